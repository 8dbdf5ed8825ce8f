// The inner loop of every distance primitive: a block of points, one per lane, against a few rows.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"

namespace excavate {

constexpr int BLOCK = 64;

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size) : data_(static_cast<T*>(::operator new(size * sizeof(T), ALIGNMENT))) {}
  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t ALIGNMENT{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, ALIGNMENT); }
  };
  std::unique_ptr<T, Free> data_;
};

// S point sets, padded to N rows each. Distances are taken after moving each set to its origin.
template <class T>
struct Points {
  const T* x;           // [S, N, D]
  const Index* sizes;   // [S]
  const T* origin;      // [S, D]
  const T* weights;     // [S, N], or null for all ones
  Index S, N, D;

  const T* row(Index s, Index i) const { return x + (s * N + i) * D; }
  T weight(Index s, Index i) const { return weights ? weights[s * N + i] : T(1); }

  void copy_centred(Index s, Index i, T* __restrict to) const {
    const T *from = row(s, i), *shift = origin + s * D;
    for (Index d = 0; d < D; ++d) to[d] = from[d] - shift[d];
  }
};

// A task's share of one set: rows [begin, end).
struct Span {
  Index set, begin, end;
};

// Cuts the sets into spans of whole blocks, sized by shape alone so that sums do not depend on the
// number of threads.
template <class T>
std::vector<Span> cut_into_spans(const Points<T>& points, Index work_per_row) {
  const Index blocks = std::clamp<Index>(std::min((1 << 14) / work_per_row + 1, points.N / (4 * BLOCK)), 1, 64);
  std::vector<Span> spans;
  for (Index s = 0; s < points.S; ++s)
    for (Index i = 0; i < points.sizes[s]; i += blocks * BLOCK)
      spans.push_back({s, i, std::min(i + blocks * BLOCK, points.sizes[s])});
  return spans;
}

template <class T>
INLINE T squared_norm(const T* row, Index D) {
  Vec<T> lanes{};
  Index d = 0;
  for (; d + LANES<T> <= D; d += LANES<T>) lanes += load(row + d) * load(row + d);
  T total = sum_lanes<T>(lanes);
  for (; d < D; ++d) total += row[d] * row[d];
  return total;
}

// |x|² + |y|² - 2 x·y loses its leading bits when x and y are close. Below this share of
// |x|² + |y|², a distance is taken again from differences.
template <class T>
constexpr T CANCELLATION = T(1) / 512;

// Up to BLOCK points, transposed into panels [D][PANEL] so that each lane holds one point.
template <class T>
class Block {
  static constexpr int L = LANES<T>, PANEL = 2 * L;
  // 12 accumulators, 2 panel vectors and a broadcast fill AVX2's 16 registers.
  static constexpr int ROWS = 6;

 public:
  explicit Block(Index D) : D_(D), panels_(BLOCK * D) {}

  int count() const { return count_; }
  const T* norms() const { return norms_; }

  // Takes rows [begin, end) of a set, at most BLOCK of them. Spare lanes repeat the last row.
  void pack(const Points<T>& points, Index s, Index begin, Index end) {
    count_ = std::min<Index>(BLOCK, end - begin);
    const Index D = D_;
    const T *origin = points.origin + s * D, *limit = points.row(points.S, 0);
    for (int first = 0; first < BLOCK; first += L) {
      T* to = panels_.get() + first / PANEL * PANEL * D + first % PANEL;
      const T* from = points.row(s, begin + std::min(first, count_ - 1));
      Vec<T> norm{};
      auto put = [&](Index d, Vec<T> values) {
        values -= origin[d];
        norm += values * values;
        store(to + d * PANEL, values);
      };
      Index d = 0;
      // Whole-vector loads overhang the last row's end, so they must fit in the array.
      if (first + L <= count_ && limit - from >= L * D + L) {
        for (; d < D; d += L) {
          Vec<T> square[L];
          UNROLL for (int i = 0; i < L; ++i) square[i] = load(from + i * D + d);
          transpose<T>(square);
          UNROLL for (int i = 0; i < L; ++i) if (d + i < D) put(d + i, square[i]);
        }
      }
      const int last = std::max(count_ - 1 - first, 0);
      for (; d < D; ++d) {
        T column[L];
        for (int i = 0; i < L; ++i) column[i] = from[std::min(i, last) * D + d];
        put(d, load(column));
      }
      store(norms_ + first, norm);
    }
  }

  // out[m][i] = offsets[m] - rows[m]·point[i]
  void scores(const T* const* rows, const T* offsets, Index M, T* out) const {
    for_each_tile(M, [&](auto R, Index m, int first) {
      Vec<T> tile[R][2];
      UNROLL for (int r = 0; r < R; ++r) tile[r][0] = tile[r][1] = offsets[m + r] - Vec<T>{};
      accumulate<R>(tile, rows + m, first, [](Vec<T> sum, Vec<T> x, T y) { return sum - x * y; });
      put_tile<R>(tile, out + m * BLOCK + first);
    });
  }

  // out[m][i] = |rows[m] - point[i]|², from differences.
  void exact_distances(const T* const* rows, Index M, T* out) const {
    for_each_tile(M, [&](auto R, Index m, int first) { exact_tile<R>(rows + m, first, out + m * BLOCK); });
  }

  // The same through products, which is half the arithmetic, wherever they keep their precision.
  void distances(const T* const* rows, const T* row_norms, Index M, T* out) const {
    if (D_ <= 8) return exact_distances(rows, M, out);
    for_each_tile(M, [&](auto R, Index m, int first) {
      Vec<T> tile[R][2] = {};
      accumulate<R>(tile, rows + m, first, [](Vec<T> sum, Vec<T> x, T y) { return sum + x * y; });
      // Close points have about equal norms, so the lane's own norm serves for both.
      decltype(Vec<T>{} < Vec<T>{}) close{};
      UNROLL for (int v = 0; v < 2; ++v) {
        const Vec<T> norm = load(norms_ + first + v * L);
        Vec<T> least = norm;
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec<T> distance = (norm + row_norms[m + r]) - T(2) * tile[r][v];
          store(out + (m + r) * BLOCK + first + v * L, distance);
          least = minimum(least, distance);
        }
        close |= least < norm * (2 * CANCELLATION<T>);
      }
      if (any(close)) exact_tile<R>(rows + m, first, out + m * BLOCK);
    });
  }

 private:
  template <class Body>
  INLINE void for_each_tile(Index M, Body body) const {
    auto across = [&](auto R, Index m) {
      for (int first = 0; first < BLOCK; first += PANEL) body(R, m, first);
    };
    Index m = 0;
    // Two tiles of 4 keep the pipeline fuller than one of 6 and one of 2.
    for (; M - m >= ROWS && M - m != 8; m += ROWS) across(std::integral_constant<int, ROWS>{}, m);
    for (; M - m >= 4; m += 4) across(std::integral_constant<int, 4>{}, m);
    for (; M - m >= 2; m += 2) across(std::integral_constant<int, 2>{}, m);
    if (m < M) across(std::integral_constant<int, 1>{}, m);
  }

  template <int R, class Step>
  INLINE void accumulate(Vec<T> (&tile)[R][2], const T* const* rows, int first, Step step) const {
    const T* panel = panels_.get() + first * D_;
    Index d = 0;
    do {
      const Vec<T> low = load(panel + d * PANEL), high = load(panel + d * PANEL + L);
      UNROLL for (int r = 0; r < R; ++r) {
        tile[r][0] = step(tile[r][0], low, rows[r][d]);
        tile[r][1] = step(tile[r][1], high, rows[r][d]);
      }
    } while (++d < D_);
  }

  template <int R>
  INLINE void put_tile(Vec<T> (&tile)[R][2], T* out) const {
    UNROLL for (int r = 0; r < R; ++r) {
      store(out + r * BLOCK, tile[r][0]);
      store(out + r * BLOCK + L, tile[r][1]);
    }
  }

  template <int R>
  void exact_tile(const T* const* rows, int first, T* out) const {
    if constexpr (R > 4) {  // differences need two more registers than products
      exact_tile<R / 2>(rows, first, out);
      exact_tile<R / 2>(rows + R / 2, first, out + R / 2 * BLOCK);
    } else {
      Vec<T> tile[R][2] = {};
      accumulate<R>(tile, rows, first, [](Vec<T> sum, Vec<T> x, T y) { return sum + (x - y) * (x - y); });
      put_tile<R>(tile, out + first);
    }
  }

  Index D_;
  int count_ = 0;
  Buffer<T> panels_;
  alignas(64) T norms_[BLOCK];
};

// Centred copies of chosen rows, as the pointers and norms that a Block is compared with.
template <class T>
struct Rows {
  Rows(Index count, Index D) : values(count * D), pointers(count), norms(count) {}

  void set(Index m, const Points<T>& points, Index s, Index i) {
    T* row = values.get() + m * points.D;
    points.copy_centred(s, i, row);
    pointers[m] = row;
    norms[m] = squared_norm(row, points.D);
  }

  Buffer<T> values;
  std::vector<const T*> pointers;
  std::vector<T> norms;
};

}  // namespace excavate
