// Vectors of doubles, of the native width: two of them hold one Vec.
#pragma once

#include "common/simd.h"

#define BK_NOINLINE __attribute__((noinline))

namespace bk::BK_ISA {

constexpr int kDoubleLanes = kLanes / 2;
constexpr double kDoubleInf = std::numeric_limits<double>::infinity();

typedef double DVec __attribute__((vector_size(4 * kLanes)));
typedef int64_t DMask __attribute__((vector_size(4 * kLanes)));
typedef double LooseDVec __attribute__((vector_size(4 * kLanes), aligned(8)));
typedef float LooseHalfVec __attribute__((vector_size(2 * kLanes), aligned(4)));

BK_INLINE DVec splat_double(double x) { return x - DVec{}; }
BK_INLINE void store_doubles(double* p, DVec x) { *reinterpret_cast<LooseDVec*>(p) = x; }
BK_INLINE DVec load_doubles(const double* p) { return *reinterpret_cast<const LooseDVec*>(p); }

BK_INLINE DVec load_doubles(const float* p) {
#if defined(BK_AVX2)
  return _mm256_cvtps_pd(_mm_loadu_ps(p));  // GCC converts two lanes at a time
#else
  return __builtin_convertvector(*reinterpret_cast<const LooseHalfVec*>(p), DVec);
#endif
}

BK_INLINE Vec to_floats(DVec low, DVec high) {
#if defined(BK_AVX2)
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
#else
  const LooseHalfVec halves[] = {__builtin_convertvector(low, LooseHalfVec),
                                 __builtin_convertvector(high, LooseHalfVec)};
  Vec x;
  std::memcpy(&x, halves, sizeof x);
  return x;
#endif
}

// As for floats, both give b where either is NaN.
BK_INLINE DVec min(DVec a, DVec b) {
#if defined(BK_AVX2)
  return _mm256_min_pd(a, b);
#else
  return a < b ? a : b;
#endif
}

BK_INLINE DVec max(DVec a, DVec b) {
#if defined(BK_AVX2)
  return _mm256_max_pd(a, b);
#else
  return a > b ? a : b;
#endif
}

// A bit for each lane in which they are equal.
BK_INLINE uint32_t equal_lanes(DVec a, DVec b) {
#if defined(BK_AVX512)
  return _mm512_cmp_pd_mask(a, b, _CMP_EQ_OQ);
#elif defined(BK_AVX2)
  return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_EQ_OQ));
#else
  uint32_t bits = 0;
  BK_UNROLL for (int lane = 0; lane < kDoubleLanes; ++lane) bits |= (a[lane] == b[lane]) << lane;
  return bits;
#endif
}

template <int Bit>
BK_INLINE DVec partner(DVec x) {
  return bit_cast<DVec>(shuffle<Partner<2 * Bit>>(bit_cast<Vec>(x), bit_cast<Vec>(x)));
}

// The smallest, or the largest, in every lane.
template <int Bit = kDoubleLanes / 2>
BK_INLINE DVec spread_min(DVec x) {
  if constexpr (Bit == 0) return x;
  else return spread_min<Bit / 2>(min(x, partner<Bit>(x)));
}

template <int Bit = kDoubleLanes / 2>
BK_INLINE DVec spread_max(DVec x) {
  if constexpr (Bit == 0) return x;
  else return spread_max<Bit / 2>(max(x, partner<Bit>(x)));
}

}  // namespace bk::BK_ISA
