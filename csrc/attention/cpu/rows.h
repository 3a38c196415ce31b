// Helpers for vectors, and for rows of whole vectors.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// A hot loop in a function of its own has all the registers to itself, and a large function that
// is compiled once keeps the build short.
#define BK_NOINLINE __attribute__((noinline))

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
  for (int64_t c = 0; c < count; c += kLanes) store(y + c, factor * load(x + c));
}

}  // namespace bk::BK_ISA
