// Small matrix products, held in registers.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// A hot loop in a function of its own has all the registers to itself.
#define BK_NOINLINE __attribute__((noinline))

// The left factor, whose elements are broadcast one by one and so may have any strides.
struct Strided {
  const float* data;
  int64_t row, col;
};

constexpr int kGemmRows = kRegisters == 32 ? 8 : 6;
// Sums restart after this many terms, which bounds their rounding error and the cache in use.
constexpr int64_t kGemmDepth = 128;

template <int Rows, int Vectors>
BK_INLINE void gemm_block(Strided a, const float* b, int64_t b_row, int64_t depth, float* c,
                          int64_t c_row, bool add) {
  Vec sum[Rows][Vectors] = {};
  _Pragma("GCC unroll 2") for (int64_t t = 0; t < depth; ++t, a.data += a.col, b += b_row) {
    Vec right[Vectors];
    BK_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    BK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a.data[r * a.row]);
      BK_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] += left * right[v];
    }
  }
  BK_UNROLL for (int r = 0; r < Rows; ++r, c += c_row)
    BK_UNROLL for (int v = 0; v < Vectors; ++v)
      store(c + v * kLanes, add ? load(c + v * kLanes) + sum[r][v] : sum[r][v]);
}

// One strip of columns. Rows go in blocks of nearly equal size: a thin block would stall.
template <int Vectors, int Rows = kGemmRows>
void gemm_strip(int64_t rows, int64_t blocks, Strided a, const float* b, int64_t b_row,
                int64_t depth, float* c, int64_t c_row, bool add) {
  for (; rows > blocks * (Rows - 1); rows -= Rows, --blocks) {
    gemm_block<Rows, Vectors>(a, b, b_row, depth, c, c_row, add);
    a.data += Rows * a.row;
    c += Rows * c_row;
  }
  if constexpr (Rows > 1)
    if (rows) gemm_strip<Vectors, Rows - 1>(rows, blocks, a, b, b_row, depth, c, c_row, add);
}

// c (rows x cols) = a (rows x depth) b (depth x cols), plus c if `add`.
// b and c are contiguous, and cols is a multiple of kLanes.
inline void gemm(int64_t rows, int64_t cols, int64_t depth, Strided a, const float* b, float* c,
                 bool add = false) {
  const int64_t blocks = ceil_div(rows, kGemmRows);
  int64_t start = 0;
  do {
    const int64_t terms = std::min(kGemmDepth, depth - start);
    const Strided left{a.data + start * a.col, a.row, a.col};
    for (int64_t col = 0; col < cols; col += 2 * kLanes) {
      const auto strip = cols - col > kLanes ? gemm_strip<2> : gemm_strip<1>;
      strip(rows, blocks, left, b + start * cols + col, cols, terms, c + col, cols, add || start);
    }
    start += kGemmDepth;
  } while (start < depth);
}

// Hides where a pointer came from. GCC otherwise keeps one base for each constant offset from a
// gathered address, and spills them.
template <class T>
BK_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// A broadcast straight from memory, which GCC would otherwise put after a scalar product.
BK_INLINE Vec broadcast(const float* p) {
  Vec x = splat(*p);
#if defined(BK_AVX2)
  asm("" : "+x"(x));
#endif
  return x;
}

inline void fill(float* row, int64_t count, float value = 0) {
  for (int64_t c = 0; c < count; c += kLanes) store(row + c, splat(value));
}

BK_INLINE float dot(const float* x, const float* y, int64_t count) {
  Vec sum{};
  for (int64_t c = 0; c < count; c += kLanes) sum += load(x + c) * load(y + c);
  return reduce_sum(sum);
}

// y += factor x
BK_INLINE void add_scaled(float* y, float factor, const float* x, int64_t count) {
  for (int64_t c = 0; c < count; c += kLanes) store(y + c, load(y + c) + factor * load(x + c));
}

BK_INLINE void scale_row(float* y, float factor, const float* x, int64_t count) {
  for (int64_t c = 0; c < count; c += kLanes) store(y + c, factor * load(x + c));
}

}  // namespace bk::BK_ISA
