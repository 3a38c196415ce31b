// Small matrix products, held in registers.
#pragma once

#include "rows.h"

namespace bk::BK_ISA {

// The left factor, whose elements are broadcast one by one and so may have any strides.
struct Strided {
  const float* data;
  int64_t row, col;
};

// The right factor: contiguous rows, `pitch` apart.
struct Matrix {
  const float* data;
  int64_t pitch;
};

// Sums restart after this many terms, which bounds their rounding error and the cache in use.
constexpr int64_t kGemmDepth = 128;

// The plain way to finish a block of the product, which starts at (row, col).
struct Store {
  float* c;
  int64_t pitch;
  bool add = false;

  template <int Rows, int Vectors>
  BK_INLINE void operator()(Vec (&x)[Rows][Vectors], int64_t row, int64_t col) const {
    float* out = c + row * pitch + col;
    BK_UNROLL for (int r = 0; r < Rows; ++r, out = opaque(out + pitch))
      BK_UNROLL for (int v = 0; v < Vectors; ++v)
        store(out + v * kLanes, add ? load(out + v * kLanes) + x[r][v] : x[r][v]);
  }
};

template <int Rows, int Vectors, class Finish>
BK_INLINE void gemm_block(int64_t row, int64_t col, Strided a, Matrix b, int64_t depth,
                          const Finish& finish) {
  Vec sum[Rows][Vectors] = {};
  a.data += row * a.row;
  b.data += col;
  _Pragma("GCC unroll 2") for (int64_t t = 0; t < depth; ++t, a.data += a.col, b.data += b.pitch) {
    Vec right[Vectors];
    BK_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b.data + v * kLanes);
    BK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a.data[r * a.row]);
      BK_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] += left * right[v];
    }
  }
  finish(sum, row, col);
}

// Rows go in blocks of nearly equal size, since a thin block would stall.
template <int Vectors, int Rows, class Finish>
BK_NOINLINE void gemm_blocks(int64_t row, int64_t end, int64_t col, Strided a, Matrix b,
                             int64_t depth, Finish finish) {
  for (int64_t blocks = ceil_div(end - row, Rows); end - row > blocks * (Rows - 1); --blocks) {
    gemm_block<Rows, Vectors>(row, col, a, b, depth, finish);
    row += Rows;
  }
  if constexpr (Rows > 1)
    if (row < end) gemm_blocks<Vectors, Rows - 1>(row, end, col, a, b, depth, finish);
}

// Rows from `row` to `end` of one strip of columns.
template <int Vectors, class Finish>
BK_INLINE void gemm_strip(int64_t row, int64_t end, int64_t col, Strided a, Matrix b,
                          int64_t depth, const Finish& finish) {
  // Where sums are short, a small block's stores overlap better with the next block.
  constexpr int kLong = kRegisters == 32 ? 8 : 6, kShort = kRegisters == 32 ? 8 : 4;
  if (depth <= 32) gemm_blocks<Vectors, kShort>(row, end, col, a, b, depth, finish);
  else gemm_blocks<Vectors, kLong>(row, end, col, a, b, depth, finish);
}

// c (rows x cols) = a (rows x depth) b (depth x cols), plus c if `add`.
// b and c are contiguous, and cols is a multiple of kLanes.
BK_NOINLINE inline void gemm(int64_t rows, int64_t cols, int64_t depth, Strided a, const float* b,
                             float* c, bool add = false) {
  int64_t start = 0;
  do {
    const int64_t terms = std::min(kGemmDepth, depth - start);
    const Strided left{a.data + start * a.col, a.row, a.col};
    const Matrix right{b + start * cols, cols};
    const Store finish{c, cols, add || start};
    for (int64_t col = 0; col < cols; col += 2 * kLanes) {
      if (cols - col > kLanes) gemm_strip<2>(0, rows, col, left, right, terms, finish);
      else gemm_strip<1>(0, rows, col, left, right, terms, finish);
    }
    start += kGemmDepth;
  } while (start < depth);
}

}  // namespace bk::BK_ISA
