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

// labels is [S, R, N]. sums is [S, R, K, stride], zeroed, with stride at least N in whole blocks.
template <class T>
void distance_sums(Workers& workers, const Points<T>& points, const int32_t* labels, Index R, Index K, T* sums,
                   Index stride) {
  const Index N = points.N, D = points.D;
  const Index band = N < 2048 ? 2 * BLOCK : N < 8192 ? 4 * BLOCK : 8 * BLOCK, bands = ceil_div(N, band);

  auto compare_bands = [&](Index s, Index a, Index b) {
    const Index size = points.sizes[s], b_end = std::min(b + band, size);
    Rows<T> rows(band, D);
    for (Index j = b; j < b_end; ++j) rows.set(j - b, points, s, j);
    Block<T> block(D);
    alignas(64) T tile[BLOCK * BLOCK] = {}, flipped[BLOCK * BLOCK];
    for (Index i = a; i < std::min(a + band, size); i += BLOCK) {
      block.pack(points, s, i, size);
      for (Index j = std::max(b, i); j < b_end; j += BLOCK) {
        const int count = std::min<Index>(BLOCK, size - j);
        if (i == j)  // every row meets itself here, which products cannot measure
          block.exact_distances(&rows.pointers[j - b], count, tile);
        else
          block.distances(&rows.pointers[j - b], &rows.norms[j - b], count, tile);
        take_roots(tile, count * BLOCK);
        if (i != j) transpose_block(tile, flipped);
        for (Index p = s * R; p < (s + 1) * R; ++p) {
          add_by_label(tile, labels + p * N + j, count, sums + p * K * stride + i, stride);
          if (i != j) add_by_label(flipped, labels + p * N + i, block.count(), sums + p * K * stride + j, stride);
        }
      }
    }
  };

  // A round-robin: within a round each band meets one other, so no two tasks write the same sums.
  for (Index round = 0; round < bands; ++round) {
    std::vector<Span> pairs;
    for (Index s = 0; s < points.S; ++s)
      for (Index a = 0; a < bands; ++a) {
        const Index b = (round + bands - a) % bands;
        if (a <= b && b * band < points.sizes[s]) pairs.push_back({s, a * band, b * band});
      }
    workers.run(pairs.size(), double(pairs.size()) * band * band * (D + 8), [&](Index task) {
      compare_bands(pairs[task].set, pairs[task].begin, pairs[task].end);
    });
  }
}

}  // namespace excavate
