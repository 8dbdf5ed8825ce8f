// The two passes of a k-means++ step. `closest` [S, R, N] holds each row's squared distance to its
// nearest seed so far; `rows` [S, R, M] names rows of each set.
#pragma once

#include <numeric>

#include "block.h"
#include "threads.h"

namespace excavate {

// For every named row and span, sums weight × min(closest, distance to that row). With `Keep`, the
// minimum replaces closest. Returns [spans][R × M].
template <bool Keep, class T>
std::vector<double> span_potentials(Workers& workers, const Points<T>& points, const std::vector<Span>& spans,
                                    const Index* rows, Index R, Index M, T* closest) {
  constexpr int L = LANES<T>;
  const Index per_set = R * M;
  Rows<T> seeds(points.S * per_set, points.D);
  for (Index m = 0; m < points.S * per_set; ++m) seeds.set(m, points, m / per_set, rows[m]);

  std::vector<double> totals(spans.size() * per_set);
  workers.run(spans.size(), double(points.S) * points.N * (per_set + 4) * (points.D + 4), [&](Index task) {
    const auto [s, begin, end] = spans[task];
    Block<T> block(points.D);
    Buffer<T> distances(per_set * BLOCK), lanes(per_set * L);
    std::fill_n(lanes.get(), per_set * L, T(0));
    for (Index i = begin; i < end; i += BLOCK) {
      block.pack(points, s, i, end);
      block.distances(&seeds.pointers[s * per_set], &seeds.norms[s * per_set], per_set, distances.get());
      alignas(64) T weights[BLOCK] = {}, partial[BLOCK] = {};
      for (int j = 0; j < block.count(); ++j) weights[j] = points.weight(s, i + j);
      for (Index r = 0; r < R; ++r) {
        T* stored = closest + (s * R + r) * points.N + i;
        T* own = block.count() == BLOCK ? stored : partial;
        if (own == partial) std::copy_n(stored, block.count(), partial);
        for (Index m = r * M; m < (r + 1) * M; ++m) {
          Vec<T> total = load(lanes.get() + m * L);
          UNROLL for (int j = 0; j < BLOCK; j += L) {
            const Vec<T> least = minimum(load(own + j), load(distances.get() + m * BLOCK + j));
            total += least * load(weights + j);
            if (Keep) store(own + j, least);
          }
          store(lanes.get() + m * L, total);
        }
        if (Keep && own == partial) std::copy_n(partial, block.count(), stored);
      }
    }
    for (Index m = 0; m < per_set; ++m) totals[task * per_set + m] = sum_lanes<T>(load(lanes.get() + m * L));
  });
  return totals;
}

template <class T>
void seed_potentials(Workers& workers, const Points<T>& points, const Index* rows, Index R, Index M, T* closest,
                     double* potentials) {
  const auto spans = cut_into_spans(points, R * M * points.D);
  const auto totals = span_potentials<false>(workers, points, spans, rows, R, M, closest);
  std::fill_n(potentials, points.S * R * M, 0.0);
  for (size_t task = 0; task < spans.size(); ++task)
    for (Index m = 0; m < R * M; ++m) potentials[spans[task].set * R * M + m] += totals[task * R * M + m];
}

// Adds the seeds [S, R] to closest, then turns uniforms [S, R, M] into rows drawn by weight × closest.
template <class T>
void add_seed_and_draw(Workers& workers, const Points<T>& points, const Index* seeds, Index R, Index M, T* closest,
                       const double* uniforms, Index* drawn) {
  // Short spans, since each draw walks one of them row by row.
  const auto spans = cut_into_spans(points, 16 * R * points.D);
  const auto totals = span_potentials<true>(workers, points, spans, seeds, R, 1, closest);
  std::vector<double> cumulative;
  for (size_t first = 0, last; first < spans.size(); first = last) {
    const Index s = spans[first].set;
    for (last = first; last < spans.size() && spans[last].set == s;) ++last;
    for (Index r = 0, p = s * R; r < R; ++r, ++p) {
      cumulative.assign(1, 0.0);
      for (size_t task = first; task < last; ++task) cumulative.push_back(cumulative.back() + totals[task * R + r]);
      for (Index m = p * M; m < (p + 1) * M; ++m) {
        double left = uniforms[m] * cumulative.back();
        const Index found = std::upper_bound(cumulative.begin() + 1, cumulative.end() - 1, left) - cumulative.begin() - 1;
        const Span& span = spans[first + found];
        left -= cumulative[found];
        drawn[m] = span.end - 1;
        for (Index i = span.begin; i < span.end && left >= 0; ++i) {
          const double mass = points.weight(s, i) * closest[p * points.N + i];
          if (mass > 0) drawn[m] = i;
          left -= mass;
        }
      }
    }
  }
}

}  // namespace excavate
