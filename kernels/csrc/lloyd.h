// Assign and accumulate, for R K-Means problems on each of S point sets.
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

// Finds each point's nearest centre in all the problems of its set, packing each block once.
template <class T>
class Assigner {
 public:
  Assigner(const Points<T>& points, const Centres<T>& centres) : points_(points), groups_(points.S) {
    for (Index p = 0; p < points.S * centres.R; ++p) {
      if (centres.k[p] == 0) continue;
      auto& groups = groups_[p / centres.R];
      if (groups.empty() || groups.back().count + centres.k[p] > GROUP) groups.push_back({Index(rows_.size()), 0, {}});
      groups.back().count += centres.k[p];
      groups.back().problems.push_back({p, centres.k[p]});
      widest_ = std::max(widest_, groups.back().count);
      for (Index j = 0; j < centres.k[p]; ++j) {
        rows_.push_back(centres.values + (p * centres.K + j) * points.D);
        half_norms_.push_back(squared_norm(rows_.back(), points.D) / 2);
      }
    }
    for (const Span& span : cut_into_spans(points, work_per_row()))
      if (!groups_[span.set].empty()) spans.push_back(span);
  }

  Index work_per_row() const { return (Index(rows_.size()) / points_.S + 4) * (points_.D + 4); }
  double work() const { return double(work_per_row()) * points_.N * points_.S; }

  // Calls found(problem, first row, block, labels, scores), where a score is (|x - c|² - |x|²) / 2.
  template <class Found>
  void assign(const Span& span, Found found) const {
    Block<T> block(points_.D);
    Buffer<T> scores(widest_ * BLOCK);
    alignas(64) Int<T> labels[BLOCK];
    alignas(64) T best[BLOCK];
    for (Index i = span.begin; i < span.end; i += BLOCK) {
      block.pack(points_, span.set, i, span.end);
      for (const Group& group : groups_[span.set]) {
        block.scores(&rows_[group.first], &half_norms_[group.first], group.count, scores.get());
        const T* own = scores.get();
        for (auto [problem, k] : group.problems) {
          argmin(own, k, labels, best);
          found(problem, i, block, labels, best);
          own += k * BLOCK;
        }
      }
    }
  }

  std::vector<Span> spans;

 private:
  // Small problems share tiles, in groups whose scores stay in the first-level cache.
  static constexpr Index GROUP = 72;
  struct Group {
    Index first, count;
    std::vector<std::pair<Index, Index>> problems;
  };

  static INLINE void argmin(const T* scores, Index k, Int<T>* labels, T* best) {
    constexpr int L = LANES<T>, CHAINS = 4;
    for (int first = 0; first < BLOCK; first += CHAINS * L) {
      Vec<T> least[CHAINS];
      Vec<Int<T>> where[CHAINS] = {}, j{};
      UNROLL for (int v = 0; v < CHAINS; ++v) least[v] = load(scores + first + v * L);
      for (Index row = 1; row < k; ++row) {
        j += 1;
        UNROLL for (int v = 0; v < CHAINS; ++v) {
          const Vec<T> score = load(scores + row * BLOCK + first + v * L);
          const auto lower = score < least[v];
          where[v] = lower ? j : where[v];
          least[v] = lower ? score : least[v];
        }
      }
      UNROLL for (int v = 0; v < CHAINS; ++v) {
        store(labels + first + v * L, where[v]);
        store(best + first + v * L, least[v]);
      }
    }
  }

  const Points<T>& points_;
  std::vector<std::vector<Group>> groups_;
  std::vector<const T*> rows_;
  std::vector<T> half_norms_;
  Index widest_ = 0;
};

template <class T>
void nearest(Workers& workers, const Points<T>& points, const Centres<T>& centres, int32_t* labels, T* distances) {
  const Assigner<T> assigner(points, centres);
  const Index D = points.D;
  workers.run(assigner.spans.size(), assigner.work(), [&](Index task) {
    const Index s = assigner.spans[task].set;
    Buffer<T> gap(D);
    assigner.assign(assigner.spans[task], [&](Index p, Index first, const Block<T>& block, const Int<T>* label, const T* score) {
      T* distance = distances + p * points.N + first;
      const T* norm = block.norms();
      const int count = block.count();
      int close = 0;
      for (int i = 0; i < count; ++i) {
        labels[p * points.N + first + i] = label[i];
        distance[i] = norm[i] + 2 * score[i];
        close |= distance[i] < norm[i] * CANCELLATION<T>;
      }
      for (int i = 0; close && i < count; ++i) {
        if (distance[i] >= norm[i] * CANCELLATION<T>) continue;
        const T* centre = centres.values + (p * centres.K + label[i]) * D;
        points.copy_centred(s, first + i, gap.get());
        for (Index d = 0; d < D; ++d) gap.get()[d] -= centre[d];
        distance[i] = squared_norm(gap.get(), D);
      }
    });
  });
}

// A row that changed cluster. Only these touch the sums, and after a few steps they are rare.
struct Move {
  int32_t problem, row, from, to;
};

template <class T>
INLINE void add_row(double* __restrict sum, const T* __restrict row, const T* __restrict origin, double weight, Index D) {
  for (Index d = 0; d < D; ++d) sum[d] += weight * double(row[d] - origin[d]);
  sum[D] += weight;
  sum[D + 1] += (weight > 0) - (weight < 0);
}

// Returns the squared distance that the centre moved.
template <class T>
INLINE T move_to_mean(T* __restrict centre, const double* __restrict sum, T* __restrict step, Index D) {
  for (Index d = 0; d < D; ++d) {
    const T mean = sum[d] / sum[D];
    step[d] = mean - centre[d];
    centre[d] = mean;
  }
  return squared_norm(step, D);
}

// sums is [S, R, K, D + 2]: weighted features, weight, members. shifts and emptied are [S, R].
template <class T>
void lloyd_step(Workers& workers, const Points<T>& points, const Centres<T>& centres, int32_t* labels, double* sums,
                T* shifts, bool* emptied) {
  const Assigner<T> assigner(points, centres);
  const Index D = points.D, K = centres.K, P = points.S * centres.R, tasks = assigner.spans.size();
  std::vector<char> touched(P * K, 0);

  // Waves bound the memory for moves, and apply them while their rows are still in cache.
  const Index wave = 32 * workers.threads();
  std::vector<std::vector<Move>> moves(std::min(wave, tasks));
  for (Index start = 0; start < tasks; start += wave) {
    const Index count = std::min(wave, tasks - start);
    workers.run(count, assigner.work() * count / tasks, [&](Index task) {
      std::vector<Move> found = std::move(moves[task]);
      found.clear();
      assigner.assign(assigner.spans[start + task], [&](Index p, Index first, const Block<T>& block, const Int<T>* label, const T*) {
        int32_t* old = labels + p * points.N + first;
        const int rows = block.count();
        uint8_t differs[BLOCK] = {};
        for (int i = 0; i < rows; ++i) differs[i] = old[i] != label[i];
        for (int eight = 0; eight < rows; eight += 8) {
          uint64_t flags;
          std::memcpy(&flags, differs + eight, 8);
          for (; flags; flags &= flags - 1) {
            const int i = eight + __builtin_ctzll(flags) / 8;
            found.push_back({int32_t(p), int32_t(first + i), old[i], int32_t(label[i])});
            old[i] = label[i];
          }
        }
      });
      moves[task] = std::move(found);
    });

    // Each problem's sums belong to one thread and change in row order, so they are reproducible.
    Index moved = 0;
    for (Index task = 0; task < count; ++task) moved += moves[task].size();
    const Index shares = std::min<Index>(workers.threads(), P);
    workers.run(shares, 8.0 * moved * (D + 16), [&](Index share) {
      const Index low = P * share / shares, high = P * (share + 1) / shares;
      for (Index task = 0; task < count; ++task) {
        const Index s = assigner.spans[start + task].set;
        for (const Move& move : moves[task]) {
          if (move.problem < low || move.problem >= high) continue;
          auto add = [&](Index cluster, double weight) {
            add_row(sums + cluster * (D + 2), points.row(s, move.row), points.origin + s * D, weight, D);
            if (!touched[cluster]) touched[cluster] = 1;
          };
          if (move.from >= 0) add(move.problem * K + move.from, -points.weight(s, move.row));
          add(move.problem * K + move.to, points.weight(s, move.row));
        }
      }
    });
  }

  workers.run(P, 8.0 * P * K * D, [&](Index p) {
    shifts[p] = 0;
    emptied[p] = false;
    if (centres.k[p] == 0) return;
    Buffer<T> step(D);
    for (Index cluster = p * K; cluster < p * K + centres.k[p]; ++cluster) {
      const double* sum = sums + cluster * (D + 2);
      if (sum[D + 1] == 0)
        emptied[p] = true;
      else if (touched[cluster])
        shifts[p] += move_to_mean(centres.values + cluster * D, sum, step.get(), D);
    }
  });
}

}  // namespace excavate
