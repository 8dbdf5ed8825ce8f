// Agreement counts on labels packed 32 rows to a word.
#pragma once

#include "block.h"
#include "threads.h"

namespace excavate {

using Word = uint32_t;
using Words = Vec<Word>;
// Packed labels are [chunks][columns][CHUNK words], zero past the last row.
constexpr Index CHUNK = 512;

// labels is [N, C]. Column c of packed marks where label c is on, column C + c where it is known.
// Returns whether any value was other than 0, 1 or NaN.
inline bool pack_labels(Workers& workers, const float* labels, Index N, Index C, Word* packed) {
  constexpr int L = LANES<float>;
  std::atomic<bool> invalid{false};
  workers.run(ceil_div(N, 32 * CHUNK), 8.0 * N * C, [&](Index chunk) {
    Word* out = packed + chunk * 2 * C * CHUNK;
    std::fill_n(out, 2 * C * CHUNK, 0);
    const Index width = ceil_div(C, L) * L;
    std::vector<float> last_rows;
    std::vector<Word> on(width), known(width), bad(width);
    for (Index word = 0, first = chunk * CHUNK * 32; word < CHUNK && first < N; ++word, first += 32) {
      const float* rows = labels + first * C;
      if ((N - first) * C < 32 * C + L) {  // whole-vector loads would pass the array's end
        last_rows.assign(32 * C + L, NAN);
        std::copy_n(rows, std::min<Index>(32, N - first) * C, last_rows.begin());
        rows = last_rows.data();
      }
      std::fill(on.begin(), on.end(), 0);
      std::fill(known.begin(), known.end(), 0);
      // Eight rows at a time are few enough streams for the hardware to prefetch.
      for (int row = 0; row < 32; row += 8)
        for (Index c = 0; c < C; c += L) {
          Words ones{}, numbers{}, others{};
          UNROLL for (int i = 7; i >= 0; --i) {
            const Vec<float> v = load(rows + (row + i) * C + c);
            const Words one = (Words)(v == 1.0f), zero = (Words)(v == 0.0f), number = (Words)(v == v);
            ones = ones + ones - one;
            numbers = numbers + numbers - number;
            others |= number & ~(one | zero);
          }
          store(&on[c], load(&on[c]) | ones << row);
          store(&known[c], load(&known[c]) | numbers << row);
          store(&bad[c], load(&bad[c]) | others);
        }
      for (Index c = 0; c < C; ++c) {
        out[c * CHUNK + word] = on[c];
        out[(C + c) * CHUNK + word] = known[c];
      }
    }
    if (std::any_of(bad.begin(), bad.begin() + C, [](Word flag) { return flag != 0; })) invalid = true;
  });
  return invalid;
}

INLINE Words count_bits(Words v) {
  v -= (v >> 1) & 0x55555555;
  v = (v & 0x33333333) + ((v >> 2) & 0x33333333);
  return (((v + (v >> 4)) & 0x0f0f0f0f) * 0x01010101) >> 24;
}

// Harley-Seal: adds 2^Level vectors of a & b into bit planes, and returns the carry out of the top one.
template <int Level>
INLINE Words carry_save(Words* planes, const Word* a, const Word* b) {
  if constexpr (Level == 0) {
    return load(a) & load(b);
  } else {
    constexpr int HALF = LANES<Word> << (Level - 1);
    const Words x = carry_save<Level - 1>(planes, a, b), y = carry_save<Level - 1>(planes, a + HALF, b + HALF);
    const Words odd = x ^ y, carry = (x & y) | (odd & planes[Level - 1]);
    planes[Level - 1] ^= odd;
    return carry;
  }
}

INLINE Index count_common(const Word* a, const Word* b, Index words) {
  constexpr int LEVELS = 4;
  Words planes[LEVELS] = {}, total{};
  for (Index w = 0; w < words; w += LANES<Word> << LEVELS) total += count_bits(carry_save<LEVELS>(planes, a + w, b + w));
  UNROLL for (int level = LEVELS - 1; level >= 0; --level) total = total + total + count_bits(planes[level]);
  return sum_lanes<Word>(total);
}

// counts is [A, B], zeroed: the rows marked in both a column of a and a column of b.
inline void count_pairs(Workers& workers, const Word* a, const Word* b, Index N, Index A, Index B, Index* counts) {
  constexpr Index GROUP = 8;  // columns of a that stay in the first-level cache while b streams by
  const bool symmetric = a == b;
  for (Index chunk = 0, words; (words = std::min(CHUNK, ceil_div(N, 32) - chunk * CHUNK)) > 0; ++chunk)
    workers.run(ceil_div(A, GROUP), 4.0 * A * B * words, [&](Index task) {
      for (Index j = symmetric ? task * GROUP : 0; j < B; ++j)
        for (Index i = task * GROUP; i < std::min(A, (task + 1) * GROUP); ++i)
          counts[i * B + j] += count_common(a + (chunk * A + i) * CHUNK, b + (chunk * B + j) * CHUNK, words);
    });
  for (Index i = 0; symmetric && i < A; ++i)
    for (Index j = 0; j < i; ++j) counts[i * B + j] = counts[j * B + i];
}

}  // namespace excavate
