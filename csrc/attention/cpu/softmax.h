// From a tile's scores to its weights and their totals, in two ways.
//
// The shifted way subtracts each query's highest score, so it sweeps the scores twice. Where
// |query| |key| shows that no exponential leaves fp32's range, no shift is needed, and no sweep.
#pragma once

#include "gemm.h"

namespace bk::BK_ISA {

// Totals restart after this many keys, which keeps their rounding error down.
constexpr int64_t kRun = 64;
constexpr float kLog2e = 1.44269504f;

// `scores` and `weights` are [key][query], with room for one more key.
BK_NOINLINE inline void weigh_shifted(float* scores, int64_t keys, float* weights, float* top,
                                      float* total) {
  constexpr int kStep = 4;  // vectors at a time, which may be two keys
  const int64_t end = keys * kTile;
  fill(scores + end, kTile, -kInf);

  Vec tops[kStep], shift[kTileVectors], sum[kTileVectors] = {};
  BK_UNROLL for (int v = 0; v < kStep; ++v) tops[v] = splat(-kInf);
  for (int64_t at = 0; at < end; at += kStep * kLanes)
    BK_UNROLL for (int v = 0; v < kStep; ++v)
      tops[v] = max(load(scores + at + v * kLanes), tops[v]);
  BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Vec highest = max(tops[v], tops[(v + kTileVectors) % kStep]);
    shift[v] = highest == -kInf ? Vec{} : highest;
    store(top + v * kLanes, shift[v]);
  }

  for (int64_t start = 0; start < end; start += kRun * kTile) {
    Vec part[kTileVectors] = {};
    for (int64_t at = start; at < std::min(start + kRun * kTile, end); at += kStep * kLanes) {
      Vec x[kStep];
      BK_UNROLL for (int v = 0; v < kStep; ++v)
        x[v] = load(scores + at + v * kLanes) - shift[v % kTileVectors];
      exp_in_place(x);
      BK_UNROLL for (int v = 0; v < kStep; ++v) {
        store(weights + at + v * kLanes, x[v]);
        part[v % kTileVectors] += x[v];
      }
    }
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) sum[v] += part[v];
  }
  fill(weights + end, kTile);
  BK_UNROLL for (int v = 0; v < kTileVectors; ++v) store(total + v * kLanes, sum[v]);
}

// Scales queries, as [d][query], so that their scores are powers of two. Returns whether 2^30
// such powers are sure to be normal and to have a finite sum. `longest_key` is a squared length.
inline bool to_bounded_exponents(float* columns, int64_t d, float longest_key) {
  constexpr float kLargestExponent = 96;
  Vec squares[kTileVectors] = {};
  for (float* x = columns; x < columns + d * kTile; x += kTile)
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec scaled = load(x + v * kLanes) * kLog2e;
      store(x + v * kLanes, scaled);
      squares[v] += scaled * scaled;
    }
  IVec beyond{};  // true for NaN too
  BK_UNROLL for (int v = 0; v < kTileVectors; ++v)
    beyond |= ~(squares[v] * longest_key <= kLargestExponent * kLargestExponent);
  return !any(beyond);
}

// Replaces N vectors by 2^x, to 2e-7 relative, for |x| <= 126. They advance step by step together,
// which hides each step's latency.
template <int N>
BK_INLINE void exp2_in_place(float* x, Vec (&sums)[kTileVectors]) {
  constexpr float kRound = 12582912.f;  // adding this leaves the nearest integer in the low bits
  // A minimax fit of 2^f on [-1/2, 1/2], highest power first.
  constexpr float kFit[] = {0.00132647273f, 0.00967151277f, 0.0555073374f,
                            0.240222421f, 0.693146978f, 1.f};
  Vec rounded[N], f[N], y[N];
  BK_UNROLL for (int v = 0; v < N; ++v) {
    rounded[v] = load(x + v * kLanes) + kRound;
    f[v] = load(x + v * kLanes) - (rounded[v] - kRound);
  }
  BK_UNROLL for (int v = 0; v < N; ++v) y[v] = f[v] * kFit[0] + kFit[1];
  BK_UNROLL for (int term = 2; term < 6; ++term)
    BK_UNROLL for (int v = 0; v < N; ++v) pin(y[v] = y[v] * f[v] + kFit[term]);
  BK_UNROLL for (int v = 0; v < N; ++v) {
    y[v] = bit_cast<Vec>(bit_cast<UVec>(y[v]) + (bit_cast<UVec>(rounded[v]) << 23));
    store(x + v * kLanes, y[v]);
    sums[v % kTileVectors] += y[v];
  }
}

// Turns such scores into weights, and adds those to the totals, if any are given.
BK_NOINLINE inline void weigh_bounded(float* x, int64_t keys, float* total) {
  constexpr int kStep = 4;
  const float* end = x + keys * kTile;
  Vec sums[kTileVectors] = {};
  for (; end - x >= kStep * kLanes; x += kStep * kLanes) exp2_in_place<kStep>(x, sums);
  if (x < end) exp2_in_place<kTileVectors>(x, sums);
  if (!total) return;
  BK_UNROLL for (int v = 0; v < kTileVectors; ++v)
    store(total + v * kLanes, load(total + v * kLanes) + sums[v]);
}

inline void add_totals(const float* weights, int64_t keys, float* total) {
  for (int i = 0; i < kTile; i += kLanes) {
    Vec sum{};
    for (int64_t j = 0; j < keys; ++j) sum += load(weights + j * kTile + i);
    store(total + i, load(total + i) + sum);
  }
}

// If a total is far from 1, scales each query's weights by a power of two, which is exact. Their
// products with the values then have about the range that they have after a shift.
inline void bring_into_range(float* weights, int64_t keys, float* total) {
  IVec outside{};
  Vec factor[kTileVectors];
  BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Vec sum = load(total + v * kLanes);
    outside |= (sum > 0x1p24f) | ((sum < 0x1p-16f) & (sum != 0));
    factor[v] = bit_cast<Vec>((254u << 23) - (bit_cast<UVec>(sum) & 255u << 23));
  }
  if (!any(outside)) return;
  const auto scale = [&](float* row) {
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v)
      store(row + v * kLanes, load(row + v * kLanes) * factor[v]);
  };
  scale(total);
  for (int64_t j = 0; j < keys; ++j) scale(weights + j * kTile);
}

}  // namespace bk::BK_ISA
