// Which costs are under a limit, as bits. NaN counts as under it, so that it is not overlooked.
#pragma once

#include "assignment/cpu/doubles.h"

namespace bk::BK_ISA {

constexpr int kWordBits = 32;

// For `count` costs, up to kWordBits, which are negated if `Negated`.
template <bool Negated, class T>
BK_INLINE uint32_t under(const T* x, int64_t step, int count, T limit) {
  uint32_t bits = 0;
  for (int k = 0; k < count; ++k)
    bits |= uint32_t{!((Negated ? -x[k * step] : x[k * step]) >= limit)} << k;
  return bits;
}

// For kWordBits adjacent costs.
template <bool Negated, class T>
BK_INLINE uint32_t under(const T* x, T limit) {
#if defined(BK_AVX2) || defined(BK_AVX512)
  constexpr int kTest = Negated ? _CMP_NLE_UQ : _CMP_NGE_UQ;
  const T bound = Negated ? -limit : limit;
  if constexpr (std::is_same_v<T, float>) {
    __m256i m[4];
    BK_UNROLL for (int k = 0; k < 4; ++k)
      m[k] = __m256i(_mm256_cmp_ps(_mm256_loadu_ps(x + 8 * k), _mm256_set1_ps(bound), kTest));
    // Packing works within each half of a register, so the groups of four come out interleaved.
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(m[0], m[1]), _mm256_packs_epi32(m[2], m[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, order));
  } else {
    uint32_t bits = 0;
    BK_UNROLL for (int k = 0; k < kWordBits; k += 4) {
      const __m256d lanes = _mm256_cmp_pd(_mm256_loadu_pd(x + k), _mm256_set1_pd(bound), kTest);
      bits |= static_cast<uint32_t>(_mm256_movemask_pd(lanes)) << k;
    }
    return bits;
  }
#else
  // Each lane gathers its own columns' bits.
  using Lanes = std::conditional_t<std::is_same_v<T, float>, Vec, DVec>;
  constexpr int kCount = sizeof(Lanes) / sizeof(T);
  decltype(Lanes{} == 0) gathered = {}, bit = {};
  BK_UNROLL for (int lane = 0; lane < kCount; ++lane) bit[lane] = 1 << lane;
  BK_UNROLL for (int k = 0; k < kWordBits; k += kCount) {
    Lanes costs;
    std::memcpy(&costs, x + k, sizeof costs);
    gathered |= ~((Negated ? -costs : costs) >= limit) & bit << k;
  }
  uint32_t bits = 0;
  BK_UNROLL for (int lane = 0; lane < kCount; ++lane) bits |= gathered[lane];
  return bits;
#endif
}

}  // namespace bk::BK_ISA
