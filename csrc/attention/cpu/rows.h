// Helpers for vectors, and for rows of whole vectors.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// A hot loop in a function of its own has all the registers to itself, and a large function that
// is compiled once keeps the build short.
#define BK_NOINLINE __attribute__((noinline))
#define BK_INLINE_LAMBDA __attribute__((always_inline))

// Queries are processed a tile at a time, one in each lane of these vectors.
constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
constexpr int kTile = kTileVectors * kLanes;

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

// Keeps steps in the order written, or GCC finishes one chain of them before it starts the next.
BK_INLINE void pin([[maybe_unused]] Vec& x) {
#if defined(BK_AVX2)
  asm volatile("" : "+x"(x));
#endif
}

BK_INLINE bool any(IVec mask) {
#if defined(BK_AVX2)
  return _mm256_movemask_ps(bit_cast<Vec>(mask));
#else
  return reduce_max(mask ? splat(1) : Vec{}) != 0;
#endif
}

// square[c][r] = row(r)[c]
template <class Row>
BK_INLINE void load_transposed(Vec* square, const Row& row) {
#if defined(BK_AVX2)
  // Loading by halves leaves only the shuffles within a half, which are the quick ones.
  BK_UNROLL for (int c = 0; c < 8; c += 4) {
    Vec x[4];
    BK_UNROLL for (int r = 0; r < 4; ++r) x[r] = _mm256_loadu2_m128(row(r + 4) + c, row(r) + c);
    const Vec low01 = _mm256_unpacklo_ps(x[0], x[1]), high01 = _mm256_unpackhi_ps(x[0], x[1]);
    const Vec low23 = _mm256_unpacklo_ps(x[2], x[3]), high23 = _mm256_unpackhi_ps(x[2], x[3]);
    square[c] = _mm256_shuffle_ps(low01, low23, 0x44);
    square[c + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
    square[c + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    square[c + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
  }
#else
  BK_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load(row(r));
  transpose(square);
#endif
}

// The transpose of kLanes contiguous rows, as `width` vectors that are `pitch` apart.
inline void to_columns(const float* rows, int64_t width, float* to, int64_t pitch) {
  for (int64_t c = 0; c < width; c += kLanes) {
    Vec square[kLanes];
    load_transposed(square, [=](int r) { return rows + r * width + c; });
    BK_UNROLL for (int l = 0; l < kLanes; ++l) store(to + (c + l) * pitch, square[l]);
  }
}

template <int Count>
BK_INLINE Vec pairwise_sum(const Vec* x) {
  if constexpr (Count == 1) return x[0];
  else return pairwise_sum<Count / 2>(x) + pairwise_sum<Count - Count / 2>(x + Count / 2);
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
  int64_t c = 0;
  for (; c + 4 * kLanes <= count; c += 4 * kLanes)
    BK_UNROLL for (int at = 0; at < 4 * kLanes; at += kLanes)
      store(y + c + at, factor * load(x + c + at));
  for (; c < count; c += kLanes) store(y + c, factor * load(x + c));
}

}  // namespace bk::BK_ISA
