// Powers and logarithms in base 2, of N vectors at a time so that their latencies overlap.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

constexpr double kLog2e = 1.4426950408889634;

template <int N, int Terms>
BK_INLINE void polynomial(const float (&highest_first)[Terms], const Vec* x, Vec* y) {
  BK_UNROLL for (int k = 0; k < N; ++k) y[k] = splat(highest_first[0]);
  BK_UNROLL for (int term = 1; term < Terms; ++term) {
    BK_UNROLL for (int k = 0; k < N; ++k) y[k] = y[k] * x[k] + highest_first[term];
  }
}

// x = 2^(scale x) for exponents from -127 to 127, to about an ulp. Keeps NaN.
template <int N>
BK_INLINE void scaled_exp2(Vec* x, float scale) {
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr float kRound = 12582912.f + 127.f;
  constexpr float kFit[] = {0.000153533619f, 0.00133988744f, 0.00961843736f, 0.0555033247f,
                            0.240226479f,    0.693147203f,   1.f};  // minimax on [-1/2, 1/2]
  Vec rounded[N], fraction[N];
  BK_UNROLL for (int k = 0; k < N; ++k) {
    rounded[k] = x[k] * scale + kRound;
    fraction[k] = x[k] * scale - (rounded[k] - kRound);
  }
  polynomial<N>(kFit, fraction, x);
  BK_UNROLL for (int k = 0; k < N; ++k) x[k] *= bit_cast<Vec>(bit_cast<UVec>(rounded[k]) << 23);
}

// x = 2^x for x < 127. Exactly 0 below -126.5; keeps NaN.
template <int N>
BK_INLINE void exp2(Vec* x) {
  BK_UNROLL for (int k = 0; k < N; ++k) x[k] = max(splat(-127.f), x[k]);
  scaled_exp2<N>(x, 1);
}

// Scales a positive normal x into [sqrt(1/2), sqrt(2)), and returns the exponent taken out.
BK_INLINE Vec take_exponent(Vec& x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const UVec above = bit_cast<UVec>(x) - kRootHalf;
  x = bit_cast<Vec>((above & 0x7fffffu) + kRootHalf);
  return __builtin_convertvector(bit_cast<IVec>(above) >> 23, Vec);
}

// x = -log2(x) for positive normal x, to about an ulp, near 1 too.
template <int N>
BK_INLINE void negative_log2(Vec* x) {
  constexpr float kFit[] = {0.125836983f, -0.207269729f, 0.215715611f,  -0.238944824f, 0.287916248f,
                            -0.360703683f, 0.480910643f, -0.721347347f, 1.442695f};  // log2(1+f)/f
  Vec exponent[N], ratio[N];
  BK_UNROLL for (int k = 0; k < N; ++k) {
    exponent[k] = take_exponent(x[k]);
    x[k] -= 1.f;
  }
  polynomial<N>(kFit, x, ratio);
  BK_UNROLL for (int k = 0; k < N; ++k) x[k] = -x[k] * ratio[k] - exponent[k];
}

}  // namespace bk::BK_ISA
