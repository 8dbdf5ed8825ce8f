// Vectors of the widest size that this module is compiled for, through GCC and Clang's vector types.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace excavate {

using Index = int64_t;

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vec = typename VectorOf<T, VECTOR_BYTES>::type;
template <class T>
constexpr int LANES = VECTOR_BYTES / sizeof(T);
// The integer as wide as T, which is what comparisons of Vec<T> give.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class T>
INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
INLINE void store(T* to, Vec<T> v) {
  typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = v;
}

template <class V>
INLINE V minimum(V a, V b) {
  return a < b ? a : b;
}

template <class T>
INLINE T sum_lanes(Vec<T> v) {
  T part[LANES<T>];
  std::memcpy(part, &v, sizeof v);
  UNROLL for (int half = LANES<T> / 2; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) part[i] += part[i + half];
  return part[0];
}

template <class Mask>
INLINE bool any(Mask mask) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
  uint64_t words[VECTOR_BYTES / 8], all = 0;
  std::memcpy(words, &mask, sizeof mask);
  for (uint64_t word : words) all |= word;
  return all != 0;
#endif
}

// Plain loops over whole buffers are what compilers turn into vector square roots.
template <class T>
INLINE void take_roots(T* values, Index count) {
  for (Index i = 0; i < count; ++i) values[i] = std::sqrt(values[i]);
}

// One stage of a transpose: swaps the odd groups of `Step` lanes in a with the even groups in b.
template <class T, int Step, int... I>
INLINE void swap_groups(Vec<T>& a, Vec<T>& b, std::integer_sequence<int, I...>) {
  constexpr int L = LANES<T>;
#if defined(__clang__)
#define SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(a, b, Vec<Int<T>>{__VA_ARGS__})
#endif
  Vec<T> low = SHUFFLE((I & Step ? L + I - Step : I)...);
  b = SHUFFLE((I & Step ? L + I : I + Step)...);
  a = low;
#undef SHUFFLE
}

template <class T, int Step = LANES<T> / 2>
INLINE void transpose(Vec<T> (&square)[LANES<T>]) {
  UNROLL for (int i = 0; i < LANES<T>; ++i)
    if (!(i & Step))
      swap_groups<T, Step>(square[i], square[i + Step], std::make_integer_sequence<int, LANES<T>>{});
  if constexpr (Step > 1) transpose<T, Step / 2>(square);
}

}  // namespace excavate
