// The noise of bayes_kernels/_ops/orders/noise.py, and its distributions, in double.
#pragma once

#include "common/philox.h"

namespace bk::BK_ISA {

// One index further into the fixed noise. Stored models rely on these exact values.
BK_INLINE uint32_t fixed_word(uint32_t word, uint32_t index) {
  uint32_t x = word + index * 0x61C88647u;
  x = (x ^ x >> 16) * 0x21F0AAADu;
  x = (x ^ x >> 15) * 0x735A2D97u;
  return x ^ x >> 15;
}

// The Philox words of pass m's 4 * kLanes ranks from `first` on.
BK_INLINE void fresh_words(std::array<uint32_t, 2> key, uint32_t m, uint32_t first,
                           UVec (&words)[1][4]) {
  words[0][0] = bit_cast<UVec>(iota()) + first / 4;
  words[0][1] = UVec{} + m;
  words[0][2] = words[0][3] = UVec{};
  philox(words, key[0], key[1]);
}

// Unlike a cast, this vectorises on every instruction set.
BK_INLINE double to_double(uint64_t below_2_to_the_52) {
  return bit_cast<double>(below_2_to_the_52 | bit_cast<uint64_t>(0x1p52)) - 0x1p52;
}

BK_INLINE double uniform(uint32_t word) { return (to_double(word) + 0.5) * 0x1p-32; }

// Of a positive normal number, to about one unit in the last place. It has no branch, so that a
// loop over it vectorises. With x = m 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
BK_INLINE double logarithm(double x) {
  const uint64_t lowest = bit_cast<uint64_t>(0.7071067811865476);
  const uint64_t bits = bit_cast<uint64_t>(x) + (bit_cast<uint64_t>(1.0) - lowest);
  const double m = bit_cast<double>((bits & 0xFFFFFFFFFFFFFu) + lowest), s = (m - 1) / (m + 1);
  double series = 2.0 / 21;
  BK_UNROLL for (int power = 19; power > 0; power -= 2) series = series * (s * s) + 2.0 / power;
  return s * series + (to_double(bits >> 52) - 1023) * 0.6931471805599453;
}

inline void fixed_gumbels(uint32_t word, int32_t count, float* to) {
  for (int32_t j = 0; j < count; ++j) to[j] = -logarithm(-logarithm(uniform(fixed_word(word, j))));
}

BK_INLINE double polynomial(const double (&highest_first)[8], double x) {
  double sum = 0;
  for (const double coefficient : highest_first) sum = sum * x + coefficient;
  return sum;
}

// For u from 2^-33 to 1 - 2^-33. The two rational fits are Wichura's (1988, algorithm AS 241).
inline double normal_quantile(double u) {
  constexpr double kCentralAbove[] = {
      2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
      13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665};
  constexpr double kCentralBelow[] = {
      5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
      5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0};
  constexpr double kTailAbove[] = {
      0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
      3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835};
  constexpr double kTailBelow[] = {
      1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
      0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0};
  const double centred = u - 0.5;
  if (std::abs(centred) <= 0.425) {
    const double x = 0.180625 - centred * centred;
    return centred * polynomial(kCentralAbove, x) / polynomial(kCentralBelow, x);
  }
  const double x = std::sqrt(-logarithm(std::min(u, 1 - u))) - 1.6;
  return std::copysign(polynomial(kTailAbove, x) / polynomial(kTailBelow, x), centred);
}

}  // namespace bk::BK_ISA
