// Per-cluster distance sums. Each distance is computed once, for both its rows and for all labellings.
#pragma once

#include "block.h"
#include "threads.h"

namespace excavate {

template <class T>
INLINE void transpose_block(const T* from, T* to) {
  constexpr int L = LANES<T>;
  for (int row = 0; row < BLOCK; row += L)
    for (int column = 0; column < BLOCK; column += L) {
      Vec<T> square[L];
      UNROLL for (int i = 0; i < L; ++i) square[i] = load(from + (row + i) * BLOCK + column);
      transpose<T>(square);
      UNROLL for (int i = 0; i < L; ++i) store(to + (column + i) * BLOCK + row, square[i]);
    }
}

// sums[labels[j]][i] += distances[j][i]. A run of equal labels is added up in registers.
template <class T>
INLINE void add_by_label(const T* distances, const int32_t* labels, int count, T* sums, Index stride) {
  constexpr int L = LANES<T>, WIDTH = std::min(BLOCK, 8 * L);
  for (int first = 0; first < BLOCK; first += WIDTH)
    for (int j = 0; j < count;) {
      const int32_t label = labels[j];
      Vec<T> run[WIDTH / L] = {};
      do {
        UNROLL for (int v = 0; v < WIDTH / L; ++v) run[v] += load(distances + j * BLOCK + first + v * L);
      } while (++j < count && labels[j] == label);
      T* sum = sums + label * stride + first;
      UNROLL for (int v = 0; v < WIDTH / L; ++v) store(sum + v * L, load(sum + v * L) + run[v]);
    }
}

// sums[j] += the total of distances[j][0..BLOCK), which takes a quarter of the shuffles of a transpose.
template <class T>
INLINE void add_row_totals(const T* distances, T* sums) {
  constexpr int L = LANES<T>;
  for (int row = 0; row < BLOCK; row += L) {
    Vec<T> square[L] = {};
    UNROLL for (int i = 0; i < L; ++i)
      UNROLL for (int column = 0; column < BLOCK; column += L) square[i] += load(distances + (row + i) * BLOCK + column);
    transpose<T>(square);
    UNROLL for (int half = L / 2; half > 0; half /= 2)
      UNROLL for (int i = 0; i < half; ++i) square[i] += square[i + half];
    store(sums + row, load(sums + row) + square[0]);
  }
}

// labels is [S, R, N]. sums is [S, R, K, stride], zeroed, with stride at least N in whole blocks.
template <class T>
void distance_sums(Workers& workers, const Points<T>& points, const int32_t* labels, Index R, Index K, T* sums,
                   Index stride) {
  const Index N = points.N, D = points.D;
  const Index band = N < 2048 ? 2 * BLOCK : N < 8192 ? 4 * BLOCK : 8 * BLOCK, bands = ceil_div(N, band);
  const Rows<T> rows(workers, points);

  auto compare_bands = [&](Index s, Index a, Index b) {
    const Index size = points.sizes[s], b_end = std::min(b + band, size);
    Block<T> block(D);
    alignas(64) T tile[BLOCK * BLOCK] = {}, flipped[BLOCK * BLOCK];
    for (Index i = a; i < std::min(a + band, size); i += BLOCK) {
      block.pack(points, s, i, size);
      const int32_t* own = labels + s * R * N + i;
      const bool one_cluster = R == 1 && block.count() == BLOCK && std::count(own, own + BLOCK, *own) == BLOCK;
      for (Index j = std::max(b, i); j < b_end; j += BLOCK) {
        const int count = std::min<Index>(BLOCK, size - j);
        if (i == j)  // every row meets itself here, which products cannot measure
          block.template exact_distances<true>(&rows.pointers[s * N + j], count, tile);
        else
          block.template distances<true>(&rows.pointers[s * N + j], &rows.norms[s * N + j], count, tile);
        if (i != j && one_cluster) add_row_totals(tile, sums + (s * K + *own) * stride + j);
        const bool flip = i != j && !one_cluster;
        if (flip) transpose_block(tile, flipped);
        for (Index p = s * R; p < (s + 1) * R; ++p) {
          add_by_label(tile, labels + p * N + j, count, sums + p * K * stride + i, stride);
          if (flip) add_by_label(flipped, labels + p * N + i, block.count(), sums + p * K * stride + j, stride);
        }
      }
    }
  };

  // A round-robin: in round r, band a meets band r - a. A task waits only for its two bands' previous
  // rounds, so no two write the same sums, and each sum is added up in one order.
  const Index per_round = bands / 2 + 1;
  std::vector<std::atomic<Index>> next_round(points.S * bands);
  workers.run(bands * points.S * per_round, double(points.S) * N * N * (D + 8) / 2, [&](Index task) {
    const Index round = task / per_round / points.S, s = task / per_round % points.S, gap = round % 2 + task % per_round * 2;
    if (gap > bands) return;
    const Index one = (round + gap) / 2 % bands, other = (round - gap + 2 * bands) / 2 % bands;
    const Index a = std::min(one, other), b = std::max(one, other);
    auto &first = next_round[s * bands + a], &second = next_round[s * bands + b];
    while (first != round || second != round) {
      if (workers.failed()) return;
      std::this_thread::yield();
    }
    if (b * band < points.sizes[s]) compare_bands(s, a * band, b * band);
    first = round + 1;
    if (a != b) second = round + 1;
  });
}

}  // namespace excavate
