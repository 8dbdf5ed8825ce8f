// Distances to centres, and their stable order.
#pragma once

#include <array>
#include <limits>

#include "block.h"
#include "threads.h"

namespace excavate {

// centres is [S, K, D] and out is [S, K, N]. Differences, not products, so that equal distances tie.
template <class T>
void squared_distances(Workers& workers, const Points<T>& points, const T* centres, Index K, T* out) {
  constexpr Index GROUP = 64;
  std::vector<const T*> rows(points.S * K);
  for (Index k = 0; k < points.S * K; ++k) rows[k] = centres + k * points.D;
  const auto spans = cut_into_spans(points, K * points.D / 16 + 1);
  workers.run(spans.size(), double(points.S) * points.N * (K + 4) * (points.D + 4), [&](Index task) {
    const auto [s, begin, end] = spans[task];
    Block<T> block(points.D);
    alignas(64) T tile[GROUP * BLOCK];
    for (Index i = begin; i < end; i += BLOCK) {
      block.pack(points, s, i, end);
      for (Index first = s * K; first < (s + 1) * K; first += GROUP) {
        const Index count = std::min(GROUP, (s + 1) * K - first);
        block.exact_distances(&rows[first], count, tile);
        for (Index k = 0; k < count; ++k) std::copy_n(tile + k * BLOCK, block.count(), out + (first + k) * points.N + i);
      }
    }
  });
}

// Non-negative floats order as their bits do.
template <class T>
struct Keyed {
  std::make_unsigned_t<Int<T>> key;
  uint32_t row;
  bool operator<(const Keyed& other) const { return key != other.key ? key < other.key : row < other.row; }
};

// Least significant digit first, so stable. Returns whichever buffer holds the result.
template <int Bits, class T>
Keyed<T>* radix_sort(Keyed<T>* from, Keyed<T>* to, Index N) {
  constexpr int PASSES = ceil_div(8 * sizeof(T) - 1, Bits), DIGITS = 1 << Bits;
  std::vector<std::array<uint32_t, DIGITS>> counts(PASSES);
  for (Index i = 0; i < N; ++i)
    UNROLL for (int pass = 0; pass < PASSES; ++pass) ++counts[pass][(from[i].key >> pass * Bits) % DIGITS];
  for (int pass = 0; pass < PASSES; ++pass, std::swap(from, to)) {
    uint32_t start = 0;
    for (uint32_t& count : counts[pass]) start += std::exchange(count, start);
    for (Index i = 0; i < N; ++i) to[counts[pass][(from[i].key >> pass * Bits) % DIGITS]++] = from[i];
  }
  return from;
}

// values is [K, N], none negative. out is [K, top]. Returns whether all values are finite.
template <class T>
bool stable_order(Workers& workers, const T* values, Index K, Index N, Index top, Index* out) {
  const Index tasks = std::min<Index>(K, 4 * workers.threads());
  std::atomic<bool> finite{true};
  workers.run(tasks, 100.0 * K * N, [&](Index task) {
    Buffer<Keyed<T>> first(N), second(N);
    for (Index k = task; k < K; k += tasks) {
      Keyed<T>* items = first.get();
      int bounded = 1;
      for (Index i = 0; i < N; ++i) {
        bounded &= values[k * N + i] <= std::numeric_limits<T>::max();
        std::memcpy(&items[i].key, values + k * N + i, sizeof(T));
        items[i].row = i;
      }
      if (!bounded) finite = false;
      if (top * 128 < N)
        std::partial_sort(items, items + top, items + N);
      else
        items = N < 4096 ? radix_sort<8>(items, second.get(), N) : radix_sort<11>(items, second.get(), N);
      for (Index i = 0; i < top; ++i) out[k * top + i] = items[i].row;
    }
  });
  return finite;
}

// x is [N, D], centres is [K, D], distances is scratch [K, N] and out is [K, top].
template <class T>
bool rank(Workers& workers, const T* x, Index N, Index D, const T* centres, Index K, T* distances, Index top, Index* out) {
  const std::vector<T> origin(D);
  squared_distances(workers, Points<T>{x, &N, origin.data(), nullptr, 1, N, D}, centres, K, distances);
  return stable_order(workers, distances, K, N, top, out);
}

}  // namespace excavate
