// The exact GELU, x Φ(x), and its slope.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// The standard normal distribution at x: Φ(x), and its density.
struct Normal {
  Vec below, density;
};

// Abramowitz and Stegun's formula 7.1.26 for erfc, which puts Φ within 1e-7 before rounding.
BK_INLINE Normal normal(Vec x) {
  constexpr float kFit[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Vec t = 1 / (1 + 0.3275911f * 0.70710678f * max(x, -x)), bell = exp(-0.5f * x * x);
  Vec series = splat(kFit[0] / 2);
  BK_UNROLL for (int term = 1; term < 5; ++term) series = series * t + kFit[term] / 2;
  const Vec tail = series * t * bell;
  return {x < 0 ? tail : 1 - tail, 0.39894228f * bell};
}

BK_INLINE Vec gelu(Vec x) { return x * normal(x).below; }

BK_INLINE Vec gelu_slope(Vec x) {
  const Normal at = normal(x);
  return at.below + x * at.density;
}

}  // namespace bk::BK_ISA
