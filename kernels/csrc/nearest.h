// Each point's nearest centre, for R K-Means problems on each of S point sets.
#pragma once

#include <limits>

#include "block.h"
#include "threads.h"

namespace excavate {

template <class T>
struct Centres {
  T* values;         // [S, R, K, D], relative to each set's origin
  const int32_t* k;  // [S, R]: centres in use; 0 skips the problem
  Index R, K;
};

// Scores chosen centres of many problems against the points, packing each block of points once.
// A score is (|x - c|² - |x|²) / 2.
template <class T>
class Scorer {
 public:
  Scorer(const Points<T>& points, const Centres<T>& centres) : points_(points), centres_(centres), groups_(points.S) {}

  // Adds centres centre_at(0) to centre_at(count - 1) of problem p. Problems come in ascending order.
  template <class CentreAt>
  void add(Index p, Index count, CentreAt centre_at) {
    auto& groups = groups_[p / centres_.R];
    if (groups.empty() || groups.back().count + count > GROUP) groups.push_back({Index(rows_.size()), 0, {}});
    groups.back().count += count;
    groups.back().problems.push_back({p, count});
    widest_ = std::max(widest_, groups.back().count);
    for (Index j = 0; j < count; ++j) {
      rows_.push_back(centres_.values + (p * centres_.K + centre_at(j)) * points_.D);
      half_norms_.push_back(squared_norm(rows_.back(), points_.D) / 2);
    }
  }

  void add_all(Index p) {
    add(p, centres_.k[p], [](Index j) { return j; });
  }

  Index work_per_row() const { return (Index(rows_.size()) / points_.S + 8) * (points_.D + 8); }
  double work() const { return double(work_per_row()) * points_.N * points_.S; }

  std::vector<Span> spans() const {
    auto spans = cut_into_spans(points_, work_per_row());
    spans.erase(std::remove_if(spans.begin(), spans.end(), [&](Span span) { return groups_[span.set].empty(); }), spans.end());
    return spans;
  }

  // Calls scored(problem, first row, block, scores [its centres][BLOCK]) for each block of the span.
  template <class Scored>
  void score(const Span& span, Scored scored) const {
    Block<T> block(points_.D);
    Buffer<T> scores(widest_ * BLOCK);
    for (Index i = span.begin; i < span.end; i += BLOCK) {
      block.pack(points_, span.set, i, span.end);
      for (const Group& group : groups_[span.set]) {
        block.scores(rows_.data() + group.first, half_norms_.data() + group.first, group.count, scores.get());
        const T* own = scores.get();
        for (auto [problem, count] : group.problems) {
          scored(problem, i, block, own);
          own += count * BLOCK;
        }
      }
    }
  }

 private:
  // Small problems share tiles, in groups whose scores stay in the first-level cache.
  static constexpr Index GROUP = 72;
  struct Group {
    Index first, count;
    std::vector<std::pair<Index, Index>> problems;
  };

  const Points<T>& points_;
  const Centres<T>& centres_;
  std::vector<std::vector<Group>> groups_;
  std::vector<const T*> rows_;
  std::vector<T> half_norms_;
  Index widest_ = 0;
};

// For each point of a block, the lowest of k scores, whose it is and, if asked, the next lowest.
template <class T>
struct Lowest {
  alignas(64) Int<T> label[BLOCK];
  alignas(64) T best[BLOCK];
  alignas(64) T second[BLOCK];

  template <bool Second>
  INLINE void find(const T* scores, Index k) {
    constexpr int L = LANES<T>, CHAINS = 4;
    for (int first = 0; first < BLOCK; first += CHAINS * L) {
      Vec<T> least[CHAINS], next[CHAINS];
      Vec<Int<T>> where[CHAINS] = {}, j{};
      UNROLL for (int v = 0; v < CHAINS; ++v) {
        least[v] = load(scores + first + v * L);
        next[v] = Vec<T>{} + std::numeric_limits<T>::infinity();
      }
      for (Index row = 1; row < k; ++row) {
        j += 1;
        UNROLL for (int v = 0; v < CHAINS; ++v) {
          const Vec<T> score = load(scores + row * BLOCK + first + v * L);
          if (Second) next[v] = minimum(next[v], maximum(least[v], score));
          where[v] = score < least[v] ? j : where[v];
          least[v] = minimum(score, least[v]);
        }
      }
      UNROLL for (int v = 0; v < CHAINS; ++v) {
        store(label + first + v * L, where[v]);
        store(best + first + v * L, least[v]);
        if (Second) store(second + first + v * L, next[v]);
      }
    }
  }
};

template <class T>
void nearest(Workers& workers, const Points<T>& points, const Centres<T>& centres, int32_t* labels, T* distances) {
  Scorer<T> scorer(points, centres);
  for (Index p = 0; p < points.S * centres.R; ++p)
    if (centres.k[p]) scorer.add_all(p);
  const auto spans = scorer.spans();
  const Index D = points.D;
  workers.run(spans.size(), scorer.work(), [&](Index task) {
    Buffer<T> gap(D);
    Lowest<T> lowest;
    scorer.score(spans[task], [&](Index p, Index first, const Block<T>& block, const T* scores) {
      lowest.template find<false>(scores, centres.k[p]);
      T* distance = distances + p * points.N + first;
      const T* norm = block.norms();
      const int count = block.count();
      int close = 0;
      for (int i = 0; i < count; ++i) {
        labels[p * points.N + first + i] = lowest.label[i];
        distance[i] = norm[i] + 2 * lowest.best[i];
        close |= distance[i] < norm[i] * CANCELLATION<T>;
      }
      for (int i = 0; close && i < count; ++i) {
        if (distance[i] >= norm[i] * CANCELLATION<T>) continue;
        const T* centre = centres.values + (p * centres.K + lowest.label[i]) * D;
        points.copy_centred(spans[task].set, first + i, gap.get());
        for (Index d = 0; d < D; ++d) gap.get()[d] -= centre[d];
        distance[i] = squared_norm(gap.get(), D);
      }
    });
  });
}

}  // namespace excavate
