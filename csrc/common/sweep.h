// Rows of any width, a vector at a time.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// One vector's worth of a row. Lanes past the row's end load as zero, and are not stored.
struct Piece {
  int64_t at, count;

  BK_INLINE Vec of(const float* row) const {
    if (count == kLanes) return load(row + at);
    float lanes[kLanes] = {};
    std::memcpy(lanes, row + at, count * sizeof(float));
    return load(lanes);
  }

  BK_INLINE void put(float* row, Vec x) const {
    if (count == kLanes) return store(row + at, x);
    float lanes[kLanes];
    store(lanes, x);
    std::memcpy(row + at, lanes, count * sizeof(float));
  }

  BK_INLINE void add(float* row, Vec x) const { put(row, of(row) + x); }

  BK_INLINE Vec trimmed(Vec x) const {
    return count == kLanes ? x : iota() < static_cast<int32_t>(count) ? x : Vec{};
  }
};

// Each body is marked with this: only when it is inlined do whole pieces lose their tests.
#define BK_SWEEP __attribute__((always_inline))

template <class Body>
BK_INLINE void sweep(int64_t width, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(Piece{at, kLanes});
  if (at < width) body(Piece{at, width - at});
}

// Scratch rows hold whole strips and dropout groups. The odd line spreads them over L1's sets.
inline int64_t scratch_stride(int64_t width) { return round_up(width, 128) + 16; }

// Zeroed, so that the columns past a row's end hold no slow subnormal.
inline Buffer<float> scratch(int64_t size) {
  Buffer<float> buffer(size);
  std::fill_n(static_cast<float*>(buffer), size, 0.f);
  return buffer;
}

}  // namespace bk::BK_ISA
