// The inner loop of every distance primitive: a block of points, one per lane, against a few rows.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace excavate {

constexpr int BLOCK = 64;

constexpr Index whole_blocks(Index rows) { return ceil_div(rows, BLOCK) * BLOCK; }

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

// S point sets, padded to N rows each. Distances are taken after moving each set to its origin, which is exact.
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
  const Index blocks = std::clamp<Index>(std::min((1 << 14) / work_per_row + 4, points.N / (8 * BLOCK)), 1, 64);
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
  // ROWS × V accumulators, V panel vectors and a broadcast fill the registers: 16, or 32 with AVX-512.
  static constexpr int L = LANES<T>, ROWS = 6, V = VECTOR_BYTES == 64 ? 4 : 2, PANEL = V * L;

 public:
  explicit Block(Index D) : D_(D), panels_(BLOCK * D) {}

  int count() const { return count_; }
  uint64_t lanes() const { return ~uint64_t(0) >> (BLOCK - count_); }  // a bit for each point
  const T* norms() const { return norms_; }

  // Takes rows [begin, end) of a set, at most BLOCK of them.
  void pack(const Points<T>& points, Index s, Index begin, Index end) {
    pack_rows(points, s, end - begin, [begin](Index i) { return begin + i; });
  }

  // Takes the first BLOCK of `count` rows, which ascend.
  void gather(const Points<T>& points, Index s, const int32_t* rows, Index count) {
    pack_rows(points, s, count, [rows](Index i) { return rows[i]; });
  }

  // out[m][i] = offsets[m] - rows[m]·point[i]
  NOINLINE void scores(const T* const* rows, const T* offsets, Index M, T* out) const {
    for_each_tile(M, [&](auto R, Index m, int first) {
      Vec<T> tile[R][V];
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) tile[r][v] = offsets[m + r] - Vec<T>{};
      accumulate<R>(tile, rows + m, first, [](Vec<T> sum, Vec<T> x, T y) { return sum - x * y; });
      put_tile<R>(tile, out + m * BLOCK + first);
    });
  }

  // out[m][i] = |rows[m] - point[i]|², or with `Root` the distance itself, from differences.
  template <bool Root = false>
  NOINLINE void exact_distances(const T* const* rows, Index M, T* out) const {
    for_each_tile(M, [&](auto R, Index m, int first) { exact_tile<R, Root>(rows + m, first, out + m * BLOCK); });
  }

  // The same through products, which is half the arithmetic, wherever they keep their precision.
  template <bool Root = false>
  NOINLINE void distances(const T* const* rows, const T* row_norms, Index M, T* out) const {
    if (D_ <= 8) return exact_distances<Root>(rows, M, out);
    for_each_tile(M, [&](auto R, Index m, int first) {
      Vec<T> tile[R][V] = {};
      accumulate<R>(tile, rows + m, first, [](Vec<T> sum, Vec<T> x, T y) { return sum + x * y; });
      uint64_t close = 0;
      UNROLL for (int v = 0; v < V; ++v) {
        const Vec<T> norm = load(norms_ + first + v * L);
        Vec<T> least = norm;
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec<T> distance = (norm + row_norms[m + r]) - T(2) * tile[r][v];
          store(out + (m + r) * BLOCK + first + v * L, Root ? roots<T>(distance) : distance);
          least = minimum(least, distance);
        }
        // Close points have about equal norms, so the lane's own norm serves for both.
        close |= lanes_below<T>(least, norm * (2 * CANCELLATION<T>));
      }
      if (close) exact_tile<R, Root>(rows + m, first, out + m * BLOCK);
    });
  }

 private:
  // Spare lanes repeat the last row.
  template <class RowAt>
  INLINE void pack_rows(const Points<T>& points, Index s, Index available, RowAt row_at) {
    count_ = std::min<Index>(BLOCK, available);
    const Index D = D_;
    const T *origin = points.origin + s * D, *limit = points.row(points.S, 0);
    for (int first = 0; first < BLOCK; first += L) {
      T* to = panels_.get() + first / PANEL * PANEL * D + first % PANEL;
      const T *from[L], *ahead[L];
      UNROLL for (int i = 0; i < L; ++i) {
        from[i] = points.row(s, row_at(std::min(first + i, count_ - 1)));
        ahead[i] = points.row(s, row_at(std::min<Index>(first + L + i, available - 1)));
      }
      Vec<T> norm{};
      auto put = [&](Index d, Vec<T> values) {
        values -= origin[d];
        norm += values * values;
        store(to + d * PANEL, values);
      };
      // Whole-vector loads overhang a row's end, so they must fit in the array.
      const Index whole = limit - from[L - 1] >= D + L ? D : D - L + 1;
      Index d = 0;
      for (; d < whole; d += L) {
        Vec<T> square[L];
        UNROLL for (int i = 0; i < L; ++i) {
          square[i] = load(from[i] + d);
          __builtin_prefetch(ahead[i] + d, 0, 2);
        }
        transpose<T>(square);
        UNROLL for (int i = 0; i < L; ++i) if (d + i < D) put(d + i, square[i]);
      }
      for (; d < D; ++d) {
        T column[L];
        for (int i = 0; i < L; ++i) column[i] = from[i][d];
        put(d, load(column));
      }
      store(norms_ + first, norm);
    }
  }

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
  INLINE void accumulate(Vec<T> (&tile)[R][V], const T* const* rows, int first, Step step) const {
    const T* panel = panels_.get() + first * D_;
    Index d = 0;
    do {
      Vec<T> x[V];
      UNROLL for (int v = 0; v < V; ++v) x[v] = load(panel + d * PANEL + v * L);
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) tile[r][v] = step(tile[r][v], x[v], rows[r][d]);
    } while (++d < D_);
  }

  template <int R, bool Root = false>
  INLINE void put_tile(Vec<T> (&tile)[R][V], T* out) const {
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v) store(out + r * BLOCK + v * L, Root ? roots<T>(tile[r][v]) : tile[r][v]);
  }

  template <int R, bool Root>
  void exact_tile(const T* const* rows, int first, T* out) const {
    if constexpr (R > 4 && VECTOR_BYTES < 64) {  // differences need two more registers than products
      exact_tile<R / 2, Root>(rows, first, out);
      exact_tile<R / 2, Root>(rows + R / 2, first, out + R / 2 * BLOCK);
    } else {
      Vec<T> tile[R][V] = {};
      accumulate<R>(tile, rows, first, [](Vec<T> sum, Vec<T> x, T y) { return sum + (x - y) * (x - y); });
      put_tile<R, Root>(tile, out + first);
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
  // Row m is points.row(set, row) for {set, row} = locate(m).
  template <class Locate>
  Rows(Workers& workers, const Points<T>& points, Index count, Locate locate)
      : values(count * points.D), pointers(count), norms(count) {
    workers.run(ceil_div(count, BLOCK), 8.0 * count * points.D, [&](Index task) {
      for (Index m = task * BLOCK; m < std::min(count, (task + 1) * BLOCK); ++m) {
        const auto [s, i] = locate(m);
        T* row = values.get() + m * points.D;
        points.copy_centred(s, i, row);
        pointers[m] = row;
        norms[m] = squared_norm(row, points.D);
      }
    });
  }

  // Every row of every set.
  Rows(Workers& workers, const Points<T>& points)
      : Rows(workers, points, points.S * points.N, [N = points.N](Index m) { return std::pair(m / N, m % N); }) {}

  Buffer<T> values;
  std::vector<const T*> pointers;
  std::vector<T> norms;
};

}  // namespace excavate
