// The two ways to fill a vector's lanes. The algorithm is written once, over either.
//
// A work item is a grid of vectors, `rows()` by `vectors()`, cut into tiles of kRows by 1. A value
// for each column takes one vector for each of the grid's columns, and a value for each row takes
// kRowFloats floats.
#pragma once

#include "assignment/cpu/doubles.h"
#include "common/convert.h"
#include "common/philox.h"
#include "common/sweep.h"

namespace bk::BK_ISA {

// The part of a matrix that takes part. If it has no rows it has no columns, and the reverse.
struct Block {
  int64_t rows, columns;
};

inline Block block_of(const SinkhornProblem& p, int64_t matrix) {
  if (!p.sizes) return {p.rows, p.columns};
  const auto size = [&](const View& sizes, int64_t most) {
    return std::clamp<int64_t>(sizes.as<int64_t>()[sizes.at(matrix)], 0, most);
  };
  const int64_t rows = size(p.sizes, p.column_sizes ? p.rows : std::min(p.rows, p.columns));
  const int64_t columns = p.column_sizes ? size(p.column_sizes, p.columns) : rows;
  return rows && columns ? Block{rows, columns} : Block{};
}

struct Add {
  static BK_INLINE Vec of(Vec a, Vec b) { return a + b; }
};
struct Max {
  static BK_INLINE Vec of(Vec a, Vec b) { return max(a, b); }
};

// One matrix, with neighbouring columns in the lanes.
class AlongRows {
 public:
  static constexpr int kMatrices = 1, kRows = kLanes, kRowFloats = 1;
  static constexpr int64_t length(int64_t n) { return round_up(n, kLanes); }

  AlongRows() = default;
  AlongRows(const SinkhornProblem& p, int64_t item)
      : sample_(item / p.count), matrix_(item % p.count), block_(block_of(p, matrix_)) {}

  int64_t rows() const { return round_up(block_.rows, kRows); }
  int64_t vectors() const { return ceil_div(block_.columns, kLanes); }
  BK_INLINE UVec columns(int64_t c) const {
    return bit_cast<UVec>(iota()) + static_cast<uint32_t>(c * kLanes);
  }
  BK_INLINE UVec matrices() const { return UVec{} + static_cast<uint32_t>(matrix_); }
  BK_INLINE UVec samples() const { return UVec{} + static_cast<uint32_t>(sample_); }

  static BK_INLINE Vec of_row(const float* values, int64_t i) { return splat(values[i]); }
  static BK_INLINE DVec of_row(const double* values, int64_t i, int) {
    return splat_double(values[i]);
  }

  // The largest of each matrix's lanes, in all of them.
  static BK_INLINE Vec matrix_max(Vec x) { return splat(reduce_max(x)); }

  // Reduces each of kRows vectors over its columns, and leaves the rows' values at the front.
  template <class Op, int Bit = 1>
  static BK_INLINE void fold(Vec* x) {
    if constexpr (Bit < kLanes) {
      BK_UNROLL for (int r = 0; r < kLanes / (2 * Bit); ++r) {
        const Vec a = x[2 * r], b = x[2 * r + 1];
        if constexpr (Bit < 4)
          x[r] = Op::of(shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<1>>(a, b));
        else x[r] = Op::of(shuffle<Blend<Bit>>(a, b), shuffle<Crossed<Bit>>(a, b));
      }
      fold<Op, 2 * Bit>(x);
    }
  }

  BK_INLINE void read(const View& view, int64_t row, int64_t c, float fill, Vec* tile) const {
    if (!is_plain(view, row, c)) return read_slowly(view, row, c, fill, tile);
    const float* from = row_of(view, row) + c * kLanes;
    BK_UNROLL for (int r = 0; r < kRows; ++r) tile[r] = load(from + r * view.stride[2]);
  }

  BK_INLINE void write(const View& view, int64_t row, int64_t c, const Vec* tile) const {
    if (!is_plain(view, row, c)) return write_slowly(view, row, c, tile);
    float* to = row_of(view, row) + c * kLanes;
    BK_UNROLL for (int r = 0; r < kRows; ++r) store(to + r * view.stride[2], tile[r]);
  }

  // Whether `write_rows` can write the view, and beats tiles, whose stores fill no whole line.
  static bool prefers_rows(const View& view) {
    return kLanes < kLineFloats && has_float_rows(view);
  }

  // Writes u K v, given the panel of K at `row`, and meanwhile fetches the next.
  BK_INLINE void write_rows(const View& view, int64_t row, const Vec* tiles, const float* u,
                            const float* v) const {
    const int64_t count = vectors(), ahead = row + 2 * kRows <= block_.rows ? kRows : 0;
    for (int64_t r = 0; r < rows_from(row); ++r) {
      float *to = row_of(view, row + r), *next_to = row_of(view, row + r + ahead);
      const float* next_tiles = reinterpret_cast<const float*>(tiles + (ahead + r) * count);
      const Vec factor = splat(u[row + r]);
      sweep(block_.columns, [&](Piece piece) BK_SWEEP {
        __builtin_prefetch(next_to + piece.at);
        __builtin_prefetch(next_tiles + piece.at);
        piece.put(to, tiles[piece.at + r] * factor * load(v + piece.at));
      });
    }
  }

  // The result's memory, if each of its panels can hold the same panel of K until the end. A matrix
  // that outgrows the second cache then takes a third less traffic.
  float* room_in(const View& out) const {
    const auto [rows, columns] = block_;
    const bool fits = has_float_rows(out) && out.stride[2] == columns && rows % kRows == 0 &&
                      columns % kLanes == 0 && columns <= kWidestInPlace;
    if (!fits || rows * columns < kSmallestInPlace) return nullptr;
    return reinterpret_cast<uintptr_t>(row_of(out, 0)) % sizeof(Vec) ? nullptr : row_of(out, 0);
  }

  // Turns a panel of K into those rows of u K v.
  BK_NOINLINE void write_in_place(int64_t row, Vec* tiles, const float* u, const float* v) const {
    const int64_t count = vectors();
    Vec scaled[kWidestInPlace / kLanes * kRows];
    for (int64_t c = 0; c < count; ++c) {
      BK_UNROLL for (int r = 0; r < kRows; ++r)
        scaled[c * kRows + r] = tiles[c * kRows + r] * u[row + r] * load(v + c * kLanes);
    }
    for (int r = 0; r < kRows; ++r)
      for (int64_t c = 0; c < count; ++c) {
        __builtin_prefetch(tiles + count * kRows);
        *tiles++ = scaled[c * kRows + r];
      }
  }

  // Zeroes what lies outside the matrix in the panel at `row`.
  BK_INLINE void clear_padding(int64_t row, Vec* tiles) const {
    Vec* const last = tiles + (vectors() - 1) * kRows;
    const IVec kept = iota() < static_cast<int32_t>(columns_from(vectors() - 1));
    BK_UNROLL for (int r = 0; r < kRows; ++r) last[r] = kept ? last[r] : Vec{};
    for (int64_t r = rows_from(row); r < kRows; ++r)
      for (Vec* tile = tiles; tile <= last; tile += kRows) tile[r] = Vec{};
  }

  Block block() const { return block_; }
  int64_t matrix() const { return matrix_; }

  // What rows add up to if columns add up to 1.
  void equal_row_sums(float* a) const {
    if (!block_.rows) return;
    const float sum = static_cast<double>(block_.columns) / block_.rows;
    std::fill(std::fill_n(a, block_.rows, sum), a + rows(), 0.f);
  }

  // Starts to fetch a tile that will soon be read or written.
  BK_INLINE void prefetch(const View& view, int64_t row, int64_t c) const {
    if (c * kLanes % kLineFloats != 0 || !is_plain(view, row, c)) return;
    const float* from = row_of(view, row) + c * kLanes;
    BK_UNROLL for (int r = 0; r < kRows; ++r) __builtin_prefetch(from + r * view.stride[2]);
  }

 private:
  static constexpr int kLineFloats = 16;
  static constexpr int64_t kSmallestInPlace = 1 << 17, kWidestInPlace = 1024;

  template <int Bit>
  struct Blend {
    static constexpr int of(int lane) { return lane & Bit ? kLanes + lane : lane; }
  };
  template <int Bit>
  struct Crossed {
    static constexpr int of(int lane) { return Blend<Bit>::of(lane) ^ Bit; }
  };

  // How much of a tile lies inside the block.
  int64_t rows_from(int64_t row) const { return std::min<int64_t>(block_.rows - row, kRows); }
  int64_t columns_from(int64_t c) const {
    return std::min<int64_t>(block_.columns - c * kLanes, kLanes);
  }

  float* row_of(const View& view, int64_t row) const {
    return view.as<float>() + view.at(sample_, matrix_, row);
  }

  static BK_INLINE bool has_float_rows(const View& view) {
    return view.dtype == Dtype::f32 && view.stride[3] == 1;
  }

  BK_INLINE bool is_plain(const View& view, int64_t row, int64_t c) const {
    return has_float_rows(view) && is_whole(row, c);
  }

  BK_INLINE bool is_whole(int64_t row, int64_t c) const {
    return row + kRows <= block_.rows && (c + 1) * kLanes <= block_.columns;
  }

  static BK_INLINE void read_transposed(const float* from, int64_t stride, Vec* tile) {
    constexpr int kAhead = 32;
    Vec columns[kLanes];
    BK_UNROLL for (int k = 0; k < kLanes; ++k) {
      __builtin_prefetch(from + (k + kAhead) * stride);
      columns[k] = load(from + k * stride);
    }
    transpose(columns);
    BK_UNROLL for (int r = 0; r < kRows; ++r) tile[r] = columns[r];
  }

  BK_NOINLINE void read_slowly(const View& view, int64_t row, int64_t c, float fill,
                               Vec* tile) const {
    const int64_t corner = view.at(sample_, matrix_, row, c * kLanes);
    if (view.dtype == Dtype::f32 && view.stride[2] == 1 && is_whole(row, c))
      return read_transposed(view.as<float>() + corner, view.stride[3], tile);
    for (int r = 0; r < kRows; ++r) tile[r] = splat(fill);
    for (int64_t r = 0; r < rows_from(row); ++r)
      load_row(view, corner + r * view.stride[2], view.stride[3], columns_from(c),
               reinterpret_cast<float*>(tile + r));
  }

  BK_NOINLINE void write_slowly(const View& view, int64_t row, int64_t c, const Vec* tile) const {
    const int64_t corner = view.at(sample_, matrix_, row, c * kLanes);
    for (int64_t r = 0; r < rows_from(row); ++r)
      store_row(view, corner + r * view.stride[2], view.stride[3], columns_from(c),
                reinterpret_cast<const float*>(tile + r));
  }

  int64_t sample_ = 0, matrix_ = 0;
  Block block_ = {};
};

// kLanes small matrices, one in each lane. It serves equal sums and a fixed number of iterations.
class AcrossBatch {
 public:
  static constexpr int kMatrices = kLanes, kRows = 4, kRowFloats = kLanes;
  static constexpr int64_t kLargest = 16;
  static constexpr int64_t length(int64_t n) { return round_up(n, kRows) * kLanes; }

  AcrossBatch() = default;
  AcrossBatch(const SinkhornProblem& p, int64_t item) : whole_{p.rows, p.columns} {
    int64_t sample = item * kLanes / p.count, matrix = item * kLanes % p.count;
    for (int lane = 0; lane < kLanes && sample < p.samples; ++lane) {
      sample_[lane] = static_cast<int32_t>(sample);
      matrix_[lane] = static_cast<int32_t>(matrix);
      const Block block = block_of(p, matrix);
      rows_[lane] = static_cast<int32_t>(block.rows);
      columns_[lane] = static_cast<int32_t>(block.columns);
      if (++matrix == p.count) matrix = 0, ++sample;
    }
  }

  int64_t rows() const { return round_up(whole_.rows, kRows); }
  int64_t vectors() const { return whole_.columns; }
  BK_INLINE UVec columns(int64_t c) const { return UVec{} + static_cast<uint32_t>(c); }
  BK_INLINE UVec matrices() const { return bit_cast<UVec>(load(matrix_)); }
  BK_INLINE UVec samples() const { return bit_cast<UVec>(load(sample_)); }

  static BK_INLINE Vec of_row(const float* values, int64_t i) { return load(values + i * kLanes); }
  static BK_INLINE DVec of_row(const double* values, int64_t i, int half) {
    return load_doubles(values + i * kLanes + half * kDoubleLanes);
  }
  static BK_INLINE Vec matrix_max(Vec x) { return x; }
  template <class Op>
  static BK_INLINE void fold(Vec*) {}

  BK_NOINLINE void read(const View& view, int64_t row, int64_t c, float fill, Vec* tile) const {
    for (int r = 0; r < kRows; ++r) tile[r] = splat(fill);
    float* to = reinterpret_cast<float*>(tile);
    const float* floats = view.as<float>();
    const uint16_t* halves = view.as<uint16_t>();
    if (view.dtype == Dtype::f32)
      visit(view, row, c, [=](int slot, int64_t at) { to[slot] = floats[at]; });
    else if (view.dtype == Dtype::bf16)
      visit(view, row, c, [=](int slot, int64_t at) { to[slot] = from_bf16(halves[at]); });
    else visit(view, row, c, [=](int slot, int64_t at) { to[slot] = from_f16(halves[at]); });
  }

  BK_NOINLINE void write(const View& view, int64_t row, int64_t c, const Vec* tile) const {
    const float* from = reinterpret_cast<const float*>(tile);
    float* floats = view.as<float>();
    uint16_t* halves = view.as<uint16_t>();
    if (view.dtype == Dtype::f32)
      visit(view, row, c, [=](int slot, int64_t at) { floats[at] = from[slot]; });
    else if (view.dtype == Dtype::bf16)
      visit(view, row, c, [=](int slot, int64_t at) { halves[at] = to_bf16(from[slot]); });
    else visit(view, row, c, [=](int slot, int64_t at) { halves[at] = to_f16(from[slot]); });
  }

  BK_INLINE void prefetch(const View&, int64_t, int64_t) const {}

  void equal_row_sums(float* a) const {
    const Vec sum = __builtin_convertvector(load(columns_), Vec) /
                    max(__builtin_convertvector(load(rows_), Vec), splat(1.f));
    for (int64_t i = 0; i < rows(); ++i) store(a + i * kLanes, sum);
  }

 private:
  // Calls copy(place in the tile, place in the view) for each element inside its matrix.
  template <class Copy>
  BK_INLINE void visit(const View& view, int64_t row, int64_t c, Copy copy) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (c >= columns_[lane]) continue;
      const int64_t top = view.at(sample_[lane], matrix_[lane], row, c);
      BK_UNROLL for (int r = 0; r < kRows; ++r)
        if (row + r < rows_[lane]) copy(r * kLanes + lane, top + r * view.stride[2]);
    }
  }

  Block whole_ = {};
  int32_t sample_[kLanes] = {}, matrix_[kLanes] = {};
  int32_t rows_[kLanes] = {}, columns_[kLanes] = {};  // 0 when unused
};

}  // namespace bk::BK_ISA
