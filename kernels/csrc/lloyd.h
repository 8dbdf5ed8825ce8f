// Assign and accumulate: one step of Lloyd's algorithm, for R problems on each of S point sets.
//
// After a few steps most centres barely move. As in Hamerly (2010), each row keeps an upper bound
// on the distance to its own centre and a lower bound on that to any other. The centres that moved
// farthest are scored anew, the others only loosen the bounds, and a row meets all the centres again
// only when its bounds cross. The labels are those of the plain algorithm.
#pragma once

#include <numeric>

#include "nearest.h"
#include "sums.h"

namespace excavate {

template <class T>
class LloydStep {
 public:
  // sums is [S, R, K, D + 2]: weighted features, weight, members. bounds [S, R, 2, whole_blocks(N)] and
  // history [S, R, K + 1] are ours from step to step; history starts infinite.
  LloydStep(Workers& workers, const Points<T>& points, const Centres<T>& centres, int32_t* labels, double* sums, T* bounds,
            T* history)
      : workers_(workers), points_(points), centres_(centres), labels_(labels), sums_(sums), bounds_(bounds), history_(history) {}

  // shifts and emptied are [S, R].
  void run(T* shifts, bool* emptied) {
    Scorer<T> scorer(points_, centres_);
    for (Index p = 0; p < P; ++p) {
      if (centres_.k[p] == 0) continue;
      const Plan& plan = plans_[p] = make_plan(p);
      if (plan.mode == BOUNDED)
        scorer.add(p, plan.movers.size(), [&](Index j) { return plan.movers[j]; });
      else
        scorer.add_all(p);
    }

    // Waves bound the memory for changes, and apply them while their rows are still in cache.
    const auto spans = scorer.spans();
    const Index tasks = spans.size(), wave = 32 * workers_.threads();
    std::vector<Findings> found;
    for (Index start = 0; start < tasks; start += wave) {
      found.resize(std::min(wave, tasks - start));
      workers_.run(found.size(), scorer.work() * found.size() / tasks, [&](Index task) {
        Findings own = std::move(found[task]);  // on this thread's stack, where no other thread's cache line is
        own.changes.clear();
        own.doubts.clear();
        scorer.score(spans[start + task], [&](Index p, Index first, const Block<T>& block, const T* scores) {
          if (plans_[p].mode == BOUNDED)
            update_bounds(p, first, block, scores, own);
          else
            assign_block(p, first, block, scores, own);
        });
        found[task] = std::move(own);
      });
      settle_doubts(found);
      apply(found);
    }
    workers_.run(P, 8.0 * P * K * D, [&](Index p) { move_centres(p, shifts[p], emptied[p]); });
  }

 private:
  static constexpr int L = LANES<T>;
  static constexpr T FAR = std::numeric_limits<T>::infinity();
  static constexpr Index GATHERING = 10;  // what packing a row for one problem costs, in centres scored

  enum Mode { PLAIN, FULL, BOUNDED };  // FULL is PLAIN that also sets the bounds
  struct Plan {
    Mode mode = PLAIN;
    std::vector<int32_t> movers;
    T drift = FAR;  // the farthest that any other centre moved
    Index doubts = 0;
    std::vector<const T*> rows;  // all its centres, once a row is in doubt
    std::vector<T> half_norms;
  };
  // A block whose labels may have changed.
  struct Change {
    BlockLabels before;
    int32_t problem, first;
  };
  // The rows of one block whose bounds crossed or, after a FULL step, would cross at the present drift.
  struct Doubt {
    int32_t problem, first;
    uint64_t rows;
  };
  struct Findings {
    std::vector<Change> changes;
    std::vector<Doubt> doubts;
  };

  T* upper(Index p) const { return bounds_ + 2 * p * stride_; }
  T* lower(Index p) const { return upper(p) + stride_; }
  T* last_moves(Index p) const { return history_ + p * (K + 1); }
  T& doubtful_share(Index p) const { return last_moves(p)[K]; }

  Plan make_plan(Index p) const {
    const Index k = centres_.k[p];
    Plan plan;
    if (k < 8 || k * D < 192) return plan;  // keeping bounds would cost as much as scoring
    plan.mode = FULL;
    const T* moved = last_moves(p);
    if (doubtful_share(p) == FAR) return plan;
    const Index moving = std::count_if(moved, moved + k, [](T distance) { return distance > 0; });
    const Index scored = 2 * moving <= k ? moving : (k + 3) / 6;
    plan.movers.resize(k);
    std::iota(plan.movers.begin(), plan.movers.end(), 0);
    std::nth_element(plan.movers.begin(), plan.movers.begin() + scored, plan.movers.end(),
                     [&](int32_t a, int32_t b) { return moved[a] > moved[b]; });
    plan.drift = moved[plan.movers[scored]];
    plan.movers.resize(scored);
    if (plan.drift == 0 || scored + doubtful_share(p) * (k + GATHERING) < 0.8 * k) plan.mode = BOUNDED;
    return plan;
  }

  // The distance behind a score, pushed by its rounding error to the side that `Sign` gives.
  template <int Sign>
  INLINE Vec<T> bound(Vec<T> score, Vec<T> norm) const {
    const T error = Sign * rounding_;
    return roots<T>(maximum(norm * (1 + 2 * error) + score * (2 + 2 * error), Vec<T>{}));
  }

  static INLINE bool doubt(Index p, Index first, const Block<T>& block, uint64_t sure, Findings& found) {
    const uint64_t rows = ~sure & block.lanes();
    if (rows) found.doubts.push_back({int32_t(p), int32_t(first), rows});
    return rows;
  }

  void assign_block(Index p, Index first, const Block<T>& block, const T* scores, Findings& found) const {
    Nearest<T> nearest(points_, centres_);
    const auto row_at = [first](int i) { return first + i; };
    if (plans_[p].mode == PLAIN) {
      nearest.template find<false>(p, block, scores, row_at);
    } else {
      nearest.template find<true>(p, block, scores, row_at);
      uint64_t sure = 0;
      UNROLL for (int i = 0; i < BLOCK; i += L) {
        const Vec<T> norm = load(block.norms() + i);
        const Vec<T> own = bound<1>(load(nearest.best + i), norm), other = bound<-1>(load(nearest.second + i), norm);
        store(upper(p) + first + i, own);
        store(lower(p) + first + i, other);
        sure |= lanes_below<T>(own + 2 * plans_[p].drift, other) << i;
      }
      doubt(p, first, block, sure, found);
    }
    int32_t* stored = labels_ + p * points_.N + first;
    const BlockLabels before(stored, block.count()), after(nearest.label, block.count());
    if (!before.differing(after)) return;
    found.changes.push_back({before, int32_t(p), int32_t(first)});
    std::copy_n(after.values, block.count(), stored);
  }

  void update_bounds(Index p, Index first, const Block<T>& block, const T* scores, Findings& found) const {
    const Plan& plan = plans_[p];
    const BlockLabels before(labels_ + p * points_.N + first, block.count());
    alignas(64) Int<T> labels[BLOCK];
    std::copy_n(before.values, BLOCK, labels);
    uint64_t sure = 0;
    constexpr int CHAINS = 2;
    for (int start = 0; start < BLOCK; start += CHAINS * L) {
      Vec<T> own[CHAINS], other[CHAINS];
      UNROLL for (int v = 0; v < CHAINS; ++v) own[v] = other[v] = Vec<T>{} + FAR;
      for (size_t j = 0; j < plan.movers.size(); ++j)
        UNROLL for (int v = 0; v < CHAINS; ++v) {
          const Vec<T> score = load(scores + j * BLOCK + start + v * L);
          const auto is_own = load(labels + start + v * L) == Int<T>(plan.movers[j]);
          own[v] = is_own ? score : own[v];
          other[v] = minimum(other[v], is_own ? Vec<T>{} + FAR : score);
        }
      UNROLL for (int v = 0; v < CHAINS; ++v) {
        const Index i = start + v * L;
        const Vec<T> norm = load(block.norms() + i);
        const Vec<T> high = own[v] < FAR ? bound<1>(own[v], norm) : load(upper(p) + first + i) + plan.drift;
        const Vec<T> low = minimum(load(lower(p) + first + i) - plan.drift, bound<-1>(other[v], norm));
        store(upper(p) + first + i, high);
        store(lower(p) + first + i, low);
        sure |= lanes_below<T>(high, low) << i;
      }
    }
    if (doubt(p, first, block, sure, found)) found.changes.push_back({before, int32_t(p), int32_t(first)});
  }

  // Compares the rows whose bounds crossed with all the centres of their problem.
  void settle_doubts(const std::vector<Findings>& found) {
    std::vector<std::vector<int32_t>> rows(P);
    for (const Findings& each : found)
      for (auto [p, first, bits] : each.doubts) {
        plans_[p].doubts += __builtin_popcountll(bits);
        for (; plans_[p].mode == BOUNDED && bits; bits &= bits - 1) rows[p].push_back(first + __builtin_ctzll(bits));
      }
    std::vector<Span> shares;  // of each problem's list
    double work = 0;
    for (Index p = 0; p < P; ++p) {
      const Index count = rows[p].size();
      for (Index i = 0; i < count; i += 4 * BLOCK) shares.push_back({p, i, std::min(count, i + 4 * BLOCK)});
      work += double(whole_blocks(count)) * (centres_.k[p] + GATHERING) * (D + 8);
      for (Index j = plans_[p].rows.size(); count && j < centres_.k[p]; ++j) {
        plans_[p].rows.push_back(centres_.values + (p * K + j) * D);
        plans_[p].half_norms.push_back(squared_norm(plans_[p].rows[j], D) / 2);
      }
    }
    workers_.run(shares.size(), work, [&](Index task) {
      const auto [p, begin, end] = shares[task];
      const Index k = centres_.k[p];
      Block<T> block(D);
      Buffer<T> scores(k * BLOCK);
      Nearest<T> nearest(points_, centres_);
      for (Index first = begin; first < end; first += BLOCK) {
        const int32_t* row = &rows[p][first];
        block.gather(points_, p / centres_.R, row, end - first);
        block.scores(plans_[p].rows.data(), plans_[p].half_norms.data(), k, scores.get());
        nearest.template find<true>(p, block, scores.get(), [row](int i) { return row[i]; });
        UNROLL for (int i = 0; i < BLOCK; i += L) {
          store(nearest.best + i, bound<1>(load(nearest.best + i), load(block.norms() + i)));
          store(nearest.second + i, bound<-1>(load(nearest.second + i), load(block.norms() + i)));
        }
        for (int i = 0; i < block.count(); ++i) {
          upper(p)[row[i]] = nearest.best[i];
          lower(p)[row[i]] = nearest.second[i];
          labels_[p * points_.N + row[i]] = nearest.label[i];
        }
      }
    });
  }

  // Each sum belongs to one thread and changes in row order, so it is reproducible. Threads share out
  // the features or, where there are too few, the problems.
  void apply(const std::vector<Findings>& found) {
    std::vector<Index> changes_before(P + 1);
    for (const Findings& each : found)
      for (const Change& change : each.changes) ++changes_before[change.problem + 1];
    std::partial_sum(changes_before.begin(), changes_before.end(), changes_before.begin());
    const Index changes = changes_before[P], width = whole_blocks(ceil_div(D, workers_.threads()));
    const Index parts = ceil_div(D, width), groups = ceil_div(workers_.threads(), parts);
    workers_.run(parts * groups, 64.0 * changes * (D + 16), [&](Index task) {
      const Index begin = task % parts * width, end = std::min(D, begin + width);
      const Index low = changes * (task / parts) / groups, high = changes * (task / parts + 1) / groups;
      for (const Findings& each : found)
        for (const auto& [before, p, first] : each.changes) {
          if (changes_before[p] < low || changes_before[p] >= high) continue;
          const Index s = p / int32_t(centres_.R);
          const ClusterSums<T> sums{points_, s, sums_ + p * K * (D + 2), &touched_[p * whole_blocks(K)], begin, end};
          const BlockLabels after(labels_ + p * points_.N + first, points_.sizes[s] - first);
          const uint64_t moved = after.differing(before);
          sums.add(first, before, moved, -1);
          sums.add(first, after, moved, 1);
        }
    });
  }

  void move_centres(Index p, T& shift, bool& emptied) const {
    shift = 0;
    emptied = false;
    if (centres_.k[p] == 0) return;
    Buffer<T> step(D);
    for (Index j = 0; j < centres_.k[p]; ++j) {
      const double* sum = sums_ + (p * K + j) * (D + 2);
      T *centre = centres_.values + (p * K + j) * D, squared = 0;
      emptied |= sum[D + 1] == 0;
      if (sum[D + 1] != 0 && touched_[p * whole_blocks(K) + j]) {
        for (Index d = 0; d < D; ++d) {
          const T mean = sum[d] / sum[D];
          step.get()[d] = mean - centre[d];
          centre[d] = mean;
        }
        squared = squared_norm(step.get(), D);
      }
      shift += squared;
      last_moves(p)[j] = std::sqrt(squared);
    }
    // The caller refills empty clusters, which voids the bounds.
    doubtful_share(p) = emptied ? FAR : T(plans_[p].doubts) / points_.sizes[p / centres_.R];
  }

  Workers& workers_;
  const Points<T> points_;
  const Centres<T> centres_;
  int32_t* const labels_;
  double* const sums_;
  T *const bounds_, *const history_;
  const Index D = points_.D, K = centres_.K, P = points_.S * centres_.R, stride_ = whole_blocks(points_.N);
  const T rounding_ = score_rounding<T>(D);
  std::vector<Plan> plans_ = std::vector<Plan>(P);
  std::vector<char> touched_ = std::vector<char>(P * whole_blocks(K));
};

}  // namespace excavate
