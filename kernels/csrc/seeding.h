// One step of greedy k-means++, for R restarts on each of S point sets.
#pragma once

#include "block.h"
#include "threads.h"

namespace excavate {

// table is [S, N, whole_blocks(N)]: the squared distance between every two rows of each set.
template <class T>
void pairwise_distances(Workers& workers, const Points<T>& points, T* table) {
  const Index N = points.N, stride = whole_blocks(N);
  const Rows<T> rows(workers, points);
  const auto spans = cut_into_spans(points, N * points.D);
  workers.run(spans.size(), double(points.S) * N * N * (points.D + 4), [&](Index task) {
    const auto [s, begin, end] = spans[task];
    Block<T> block(points.D);
    alignas(64) T tile[BLOCK * BLOCK];
    for (Index i = begin; i < end; i += BLOCK) {
      block.pack(points, s, i, end);
      for (Index j = s * N, last = j + points.sizes[s]; j < last; j += BLOCK) {
        const Index count = std::min<Index>(BLOCK, last - j);
        block.distances(&rows.pointers[j], &rows.norms[j], count, tile);
        for (Index m = 0; m < count; ++m) std::copy_n(tile + m * BLOCK, BLOCK, table + (j + m) * stride + i);
      }
    }
  });
}

template <class T>
struct SeedStep {
  Workers& workers;
  const Points<T> points;
  const Index R, M, draws;
  const Index* candidates;  // [S, R, M]
  const double* uniforms;   // [S, R, draws]
  T* closest;               // [S, R, stride]: weight × squared distance to the nearest seed; 0 for padding
  Index* seeds;             // [S, R]
  Index* drawn;             // [S, R, draws]

  const Index stride = whole_blocks(points.N), blocks = stride / BLOCK, P = points.S * R;

  // With a table of pairwise distances, each restart is a task that only looks them up.
  void run(const T* table) {
    std::vector<double> potentials(P * M), masses(P * blocks);
    if (!table && M > 1) measure<false>(candidates, M, potentials.data());
    if (!table) {
      for (Index p = 0; p < P; ++p) choose(p, &potentials[p * M]);
      if (draws) measure<true>(seeds, 1, masses.data());
    }
    workers.run(P, 16.0 * P * (table ? M * stride : blocks + draws * BLOCK), [&](Index p) {
      if (table) look_up(p, table + p / R * points.N * stride, &potentials[p * M], &masses[p * blocks]);
      if (draws) draw(p, &masses[p * blocks]);
    });
  }

  void choose(Index p, const double* potentials) {
    seeds[p] = candidates[p * M + (std::min_element(potentials, potentials + M) - potentials)];
  }

  // The lanes' totals of min(closest, weight × distances) over the block at row i. `Keep` stores the minimum.
  template <bool Keep>
  INLINE Vec<T> lowered(Index p, Index s, Index i, const T* distances) const {
    alignas(64) T weighted[BLOCK];
    if (points.weights) {
      for (Index j = 0; j < BLOCK; ++j) weighted[j] = i + j < points.N ? distances[j] * points.weight(s, i + j) : 0;
      distances = weighted;
    }
    T* own = closest + p * stride + i;
    Vec<T> total{};
    UNROLL for (int j = 0; j < BLOCK; j += LANES<T>) {
      const Vec<T> least = minimum(load(own + j), load(distances + j));
      if (Keep) store(own + j, least);
      total += least;
    }
    return total;
  }

  // Computes the distances to rows [S, R, count]. `Keep` lowers closest and gives each block's total
  // [S, R, blocks]; otherwise out is each row's potential.
  template <bool Keep>
  void measure(const Index* rows, Index count, double* out) const {
    constexpr int L = LANES<T>;
    const Index per_set = R * count;
    const Rows<T> targets(workers, points, P * count, [&](Index m) { return std::pair(m / per_set, rows[m]); });
    const auto spans = cut_into_spans(points, per_set * points.D);
    std::vector<T> totals(Keep ? 0 : spans.size() * per_set);
    workers.run(spans.size(), double(points.S) * points.N * (per_set + 8) * (points.D + 8), [&](Index task) {
      const auto [s, begin, end] = spans[task];
      Block<T> block(points.D);
      Buffer<T> distances(per_set * BLOCK), lanes(per_set * L);
      std::fill_n(lanes.get(), per_set * L, T(0));
      for (Index i = begin; i < end; i += BLOCK) {
        block.pack(points, s, i, end);
        block.distances(&targets.pointers[s * per_set], &targets.norms[s * per_set], per_set, distances.get());
        for (Index p = s * R, m = 0; m < per_set; ++p)
          for (const Index last = m + count; m < last; ++m) {
            const Vec<T> total = lowered<Keep>(p, s, i, distances.get() + m * BLOCK);
            if (Keep)
              out[p * blocks + i / BLOCK] = sum_lanes<T>(total);
            else
              store(lanes.get() + m * L, load(lanes.get() + m * L) + total);
          }
      }
      for (Index m = 0; !Keep && m < per_set; ++m) totals[task * per_set + m] = sum_lanes<T>(load(lanes.get() + m * L));
    });
    for (size_t task = 0; !Keep && task < spans.size(); ++task)
      for (Index m = 0; m < per_set; ++m) out[spans[task].set * per_set + m] += totals[task * per_set + m];
  }

  void look_up(Index p, const T* table, double* potentials, double* masses) {
    const Index s = p / R, size = points.sizes[s];
    for (Index m = 0; M > 1 && m < M; ++m) {
      Vec<T> total{};
      for (Index i = 0; i < size; i += BLOCK) total += lowered<false>(p, s, i, table + candidates[p * M + m] * stride + i);
      potentials[m] = sum_lanes<T>(total);
    }
    choose(p, potentials);
    for (Index i = 0; i < size; i += BLOCK)
      masses[i / BLOCK] = sum_lanes<T>(lowered<true>(p, s, i, table + seeds[p] * stride + i));
  }

  // Finds each uniform's block from the blocks' totals, then its row.
  void draw(Index p, double* masses) const {
    const Index size = points.sizes[p / R], used = ceil_div(size, BLOCK);
    for (Index b = 1; b < used; ++b) masses[b] += masses[b - 1];
    for (Index m = p * draws; m < (p + 1) * draws; ++m) {
      double left = uniforms[m] * masses[used - 1];
      const Index b = std::upper_bound(masses, masses + used - 1, left) - masses, end = std::min(size, (b + 1) * BLOCK);
      if (b) left -= masses[b - 1];
      Index row = end - 1;
      for (Index i = b * BLOCK; i < end && left >= 0; ++i) {
        if (closest[p * stride + i] > 0) row = i;
        left -= closest[p * stride + i];
      }
      drawn[m] = row;
    }
  }
};

}  // namespace excavate
