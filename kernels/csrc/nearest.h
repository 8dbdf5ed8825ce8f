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

// Rounding moves a squared distance d² that comes from a score by less than this share of |x|² + d².
// It grows with D because, after one large product, all the small ones can be rounded the same way.
template <class T>
constexpr T score_rounding(Index D) {
  return (6 + T(D) / 4) * std::numeric_limits<T>::epsilon();
}

// |x - b|² - |x - a|², as (a - b)·((x - a) + (x - b)), which keeps its digits however far x is from zero or from both.
template <class T>
INLINE T extra_distance(const T* x, const T* origin, const T* a, const T* b, Index D) {
  auto term = [](auto x, auto a, auto b) { return (a - b) * ((x - a) + (x - b)); };
  Vec<T> lanes{};
  Index d = 0;
  for (; d + LANES<T> <= D; d += LANES<T>) lanes += term(load(x + d) - load(origin + d), load(a + d), load(b + d));
  T total = d ? sum_lanes<T>(lanes) : 0;
  for (; d < D; ++d) total += term(x[d] - origin[d], a[d], b[d]);
  return total;
}

// For each point of a block, its nearest centre. The scores decide, unless several are within rounding of the lowest.
template <class T>
class Nearest {
 public:
  alignas(64) Int<T> label[BLOCK];
  alignas(64) T best[BLOCK];    // the lowest score
  alignas(64) T second[BLOCK];  // if asked for: the lowest among the other centres

  Nearest(const Points<T>& points, const Centres<T>& centres) : points_(points), centres_(centres) {}

  // scores is [k][BLOCK], for all the centres of problem p. Lane i of the block holds row row_at(i).
  template <bool Second, class RowAt>
  INLINE void find(Index p, const Block<T>& block, const T* scores, RowAt row_at) {
    const Index k = centres_.k[p];
    const uint64_t sure = Second ? two_lowest(block.norms(), scores, k) : lowest(block.norms(), scores, k);
    for (uint64_t left = ~sure & block.lanes(); left; left &= left - 1) {
      const int i = __builtin_ctzll(left);
      label[i] = nearest_contender(p, row_at(i), scores + i, limit(best[i], block.norms()[i]));
      second[i] = best[i];
    }
  }

 private:
  static constexpr int L = LANES<T>, CHAINS = 4;

  // The highest score that the nearest centre can have.
  template <class V>
  INLINE V limit(V lowest, V norm) const {
    const V squared_distance = maximum(norm + 2 * lowest, V{});
    return lowest + rounding_ * (norm + squared_distance);
  }

  // Sets best and label. Returns the lanes that have one contender only.
  INLINE uint64_t lowest(const T* norms, const T* scores, Index k) {
    uint64_t sure = 0;
    for (int first = 0; first < BLOCK; first += CHAINS * L) {
      Vec<T> least[CHAINS], highest[CHAINS];
      UNROLL for (int v = 0; v < CHAINS; ++v) least[v] = load(scores + first + v * L);
      for (Index row = 1; row < k; ++row)
        UNROLL for (int v = 0; v < CHAINS; ++v) least[v] = minimum(least[v], load(scores + row * BLOCK + first + v * L));
      UNROLL for (int v = 0; v < CHAINS; ++v) highest[v] = limit(least[v], load(norms + first + v * L));
      // Contender j adds k + j, so one total tells whether there is just one, and which. It costs no more than an argmin.
      Vec<T> total[CHAINS] = {}, mark = Vec<T>{} + T(k);
      for (Index row = 0; row < k; ++row, mark += 1)
        UNROLL for (int v = 0; v < CHAINS; ++v)
          total[v] = load(scores + row * BLOCK + first + v * L) > highest[v] ? total[v] : total[v] + mark;
      UNROLL for (int v = 0; v < CHAINS; ++v) {
        const Vec<T> which = minimum(total[v], mark) - T(k);
        store(label + first + v * L, __builtin_convertvector(which, Vec<Int<T>>));
        store(best + first + v * L, least[v]);
        sure |= lanes_below<T>(total[v], mark) << (first + v * L);
      }
    }
    return sure;
  }

  // The same, and sets second.
  INLINE uint64_t two_lowest(const T* norms, const T* scores, Index k) {
    uint64_t sure = 0;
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
          next[v] = minimum(next[v], maximum(least[v], score));
          where[v] = score < least[v] ? j : where[v];
          least[v] = minimum(score, least[v]);
        }
      }
      UNROLL for (int v = 0; v < CHAINS; ++v) {
        store(label + first + v * L, where[v]);
        store(best + first + v * L, least[v]);
        store(second + first + v * L, next[v]);
        sure |= lanes_below<T>(limit(least[v], load(norms + first + v * L)), next[v]) << (first + v * L);
      }
    }
    return sure;
  }

  // Compares, from differences, the centres whose scores are not above `highest`. Ties go to the lower index.
  NOINLINE Index nearest_contender(Index p, Index row, const T* scores, T highest) const {
    const Index D = points_.D, s = p / centres_.R;
    const T *x = points_.row(s, row), *origin = points_.origin + s * D, *centres = centres_.values + p * centres_.K * D;
    Index leader = -1;
    for (Index j = 0; j < centres_.k[p]; ++j) {
      if (scores[j * BLOCK] > highest) continue;
      if (leader < 0 || extra_distance(x, origin, centres + leader * D, centres + j * D, D) < 0) leader = j;
    }
    return leader;
  }

  const Points<T>& points_;
  const Centres<T>& centres_;
  const T rounding_ = score_rounding<T>(points_.D);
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
    Nearest<T> found(points, centres);
    scorer.score(spans[task], [&](Index p, Index first, const Block<T>& block, const T* scores) {
      found.template find<false>(p, block, scores, [first](int i) { return first + i; });
      T* distance = distances + p * points.N + first;
      const T* norm = block.norms();
      const int count = block.count();
      int close = 0;
      for (int i = 0; i < count; ++i) {
        labels[p * points.N + first + i] = found.label[i];
        distance[i] = norm[i] + 2 * found.best[i];
        close |= distance[i] < norm[i] * CANCELLATION<T>;
      }
      for (int i = 0; close && i < count; ++i) {
        if (distance[i] >= norm[i] * CANCELLATION<T>) continue;
        const T* centre = centres.values + (p * centres.K + found.label[i]) * D;
        points.copy_centred(spans[task].set, first + i, gap.get());
        for (Index d = 0; d < D; ++d) gap.get()[d] -= centre[d];
        distance[i] = squared_norm(gap.get(), D);
      }
    });
  });
}

}  // namespace excavate
