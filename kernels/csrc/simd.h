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
// For inner loops, whose registers a large caller would take.
#define NOINLINE __attribute__((noinline))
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

template <class V>
INLINE V maximum(V a, V b) {
  return a > b ? a : b;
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
INLINE uint64_t lane_bits(Mask mask) {
  uint64_t bits = 0;
  UNROLL for (size_t i = 0; i < sizeof mask / sizeof mask[0]; ++i) bits |= mask[i] & (1 << i);
  return bits;
}

// Bit i is set where a[i] < b[i].
template <class T>
INLINE uint64_t lanes_below(Vec<T> a, Vec<T> b) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); else return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps((__m256)(a < b)); else return _mm256_movemask_pd((__m256d)(a < b));
#else
  return lane_bits(a < b);
#endif
}

// Bit i is set where a[i] != b[i].
INLINE uint64_t lanes_unequal(Vec<int32_t> a, Vec<int32_t> b) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_cmpneq_epi32_mask((__m512i)a, (__m512i)b);
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(a != b));
#else
  return lane_bits(a != b);
#endif
}

template <class T>
INLINE Vec<T> roots(Vec<T> v) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_sqrt_ps(v); else return _mm512_sqrt_pd(v);
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_sqrt_ps(v); else return _mm256_sqrt_pd(v);
#else
  UNROLL for (int i = 0; i < LANES<T>; ++i) v[i] = std::sqrt(v[i]);
  return v;
#endif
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
