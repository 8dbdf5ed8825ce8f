// Keeps the clusters' sums in step with the labels, touching only the rows that changed cluster.
#pragma once

#include "block.h"

namespace excavate {

// The labels of one block, and 0 past its last row.
struct BlockLabels {
  static constexpr int L = LANES<int32_t>;
  alignas(64) int32_t values[BLOCK];

  BlockLabels() = default;

  template <class Label>
  INLINE BlockLabels(const Label* from, Index count) {
    if (count >= BLOCK)
      for (int i = 0; i < BLOCK; ++i) values[i] = from[i];
    else
      for (int i = 0; i < BLOCK; ++i) values[i] = i < count ? from[i] : 0;
  }

  INLINE uint64_t differing(const BlockLabels& other) const {
    uint64_t rows = 0;
    UNROLL for (int i = 0; i < BLOCK; i += L) rows |= lanes_unequal(load(values + i), load(other.values + i)) << i;
    return rows;
  }

  INLINE uint64_t other_than(int32_t label) const {
    uint64_t rows = 0;
    UNROLL for (int i = 0; i < BLOCK; i += L) rows |= lanes_unequal(load(values + i), Vec<int32_t>{} + label) << i;
    return rows;
  }
};

// One problem's sums [K, D + 2] (weighted features, weight, members), or a range of their features.
template <class T>
struct ClusterSums {
  const Points<T>& points;
  Index set;
  double* sums;
  char* touched;     // [K]
  Index begin, end;  // features; whoever has feature 0 also keeps weight and members

  // Adds `sign` times the marked rows of the block at `first`, one cluster at a time.
  INLINE void add(Index first, const BlockLabels& labels, uint64_t marked, double sign) const {
    while (marked) {
      const int32_t label = labels.values[__builtin_ctzll(marked)];
      const uint64_t members = marked & ~labels.other_than(label);
      marked &= ~members;
      if (label < 0) continue;
      if (points.weights)
        add_members<true>(first, members, label, sign);
      else
        add_members<false>(first, members, label, sign);
    }
  }

  INLINE void add_row(double* __restrict sum, const T* __restrict row, const T* __restrict origin, double weight) const {
    for (Index d = begin; d < end; ++d) sum[d] += weight * double(row[d] - origin[d]);
  }

  template <bool Weighted>
  INLINE void add_members(Index first, uint64_t members, int32_t label, double sign) const {
    constexpr int W = LANES<double>;
    using Narrow = typename VectorOf<T, W * sizeof(T)>::type;
    const Index D = points.D;
    const T *rows = points.row(set, first), *origin = points.origin + set * D;
    const T* weights = Weighted ? points.weights + set * points.N + first : nullptr;
    double* sum = sums + label * (D + 2);
    auto each_member = [&](auto body) {
      for (uint64_t left = members; left; left &= left - 1) body(__builtin_ctzll(left));
    };
    auto total = [&](Index d, Narrow shift) {
      Vec<double> lanes{};
      each_member([&](int i) {
        Narrow values;
        std::memcpy(&values, rows + i * D + d, sizeof values);
        lanes += __builtin_convertvector(values - shift, Vec<double>) * (Weighted ? double(weights[i]) : 1.0);
      });
      return lanes * sign;
    };
    Narrow shift{};
    Index d = begin;
    if (D >= 64) {  // long rows are read in one sweep each; short ones are totalled in registers
      each_member([&](int i) { add_row(sum, rows + i * D, origin, Weighted ? sign * weights[i] : sign); });
      d = end;
    }
    for (; d + W <= end; d += W) {
      std::memcpy(&shift, origin + d, sizeof shift);
      store(sum + d, load(sum + d) + total(d, shift));
    }
    // A whole-vector load overhangs the row's end, so it must fit in the array.
    if (d < end && points.row(points.S, 0) - rows >= BLOCK * D + W) {
      for (Index i = 0; i < end - d; ++i) shift[i] = origin[d + i];
      const Vec<double> rest = total(d, shift);
      for (Index i = 0; i < end - d; ++i) sum[d + i] += rest[i];
    } else {
      for (; d < end; ++d) {
        double rest = 0;
        each_member([&](int i) { rest += double(rows[i * D + d] - origin[d]) * (Weighted ? weights[i] : 1); });
        sum[d] += rest * sign;
      }
    }
    if (begin != 0) return;
    touched[label] = 1;
    if (Weighted) {
      each_member([&](int i) {
        sum[D] += sign * weights[i];
        sum[D + 1] += sign * (weights[i] > 0);
      });
    } else {
      sum[D] = sum[D + 1] += sign * __builtin_popcountll(members);
    }
  }
};

}  // namespace excavate
