// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), one counter per lane.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

typedef uint64_t WideVec __attribute__((vector_size(4 * kLanes)));

// The low half of each 64-bit lane, times m.
BK_INLINE WideVec multiply_low(WideVec x, uint32_t m) {
#if defined(BK_AVX512)
  const __m512i factor = _mm512_set1_epi64(m);
  return bit_cast<WideVec>(_mm512_maskz_mul_epu32(0xff, bit_cast<__m512i>(x), factor));
#elif defined(BK_AVX2)
  return bit_cast<WideVec>(_mm256_mul_epu32(bit_cast<__m256i>(x), _mm256_set1_epi64x(m)));
#elif defined(__x86_64__) && BK_LANES == 4
  return bit_cast<WideVec>(_mm_mul_epu32(bit_cast<__m128i>(x), _mm_set1_epi64x(m)));
#else
  return (x & 0xffffffffu) * m;
#endif
}

// Of every four lanes, the middle two change places.
struct MiddleSwapped {
  static constexpr int of(int lane) { return (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1; }
};

BK_INLINE UVec swap_middle(UVec x) {
  return bit_cast<UVec>(shuffle<MiddleSwapped>(bit_cast<Vec>(x), bit_cast<Vec>(x)));
}

// The even or the odd lanes: two of the first vector, two of the second, and so on.
template <int Odd>
struct EveryOther {
  static constexpr int of(int lane) {
    return (lane & 2 ? kLanes : 0) + (lane & ~3) + 2 * (lane & 1) + Odd;
  }
};

// The results have their middle lanes swapped: that order takes one instruction, the plain one two.
BK_INLINE void multiply_wide(UVec x, uint32_t m, UVec& high, UVec& low) {
  const WideVec pairs = bit_cast<WideVec>(x);
  const Vec even = bit_cast<Vec>(multiply_low(pairs, m));
  const Vec odd = bit_cast<Vec>(multiply_low(pairs >> 32, m));
  low = bit_cast<UVec>(shuffle<EveryOther<0>>(even, odd));
  high = bit_cast<UVec>(shuffle<EveryOther<1>>(even, odd));
}

// Replaces N sets of counters by their random words. With N > 1 their latencies overlap.
template <int N>
BK_INLINE void philox(UVec (&words)[N][4], uint32_t key0, uint32_t key1) {
  // A product moves between words 0, 1 and words 2, 3. With only those swapped, all lanes line up.
  const auto swap_last_words = [&]() __attribute__((always_inline)) {
    BK_UNROLL for (int set = 0; set < N; ++set)
      BK_UNROLL for (int word = 2; word < 4; ++word)
        words[set][word] = swap_middle(words[set][word]);
  };
  swap_last_words();
  BK_UNROLL for (int round = 0; round < 10; ++round) {
    BK_UNROLL for (int set = 0; set < N; ++set) {
      UVec* c = words[set];
      UVec high0, low0, high2, low2;
      multiply_wide(c[0], 0xD2511F53u, high0, low0);
      multiply_wide(c[2], 0xCD9E8D57u, high2, low2);
      UVec keyed1 = c[1] ^ key0, keyed3 = c[3] ^ key1;
#if defined(BK_AVX2)
      asm("" : "+x"(keyed1));  // or GCC takes the keys last, when the next round is waiting
      asm("" : "+x"(keyed3));
#endif
      c[0] = high2 ^ keyed1;
      c[1] = low2;
      c[2] = high0 ^ keyed3;
      c[3] = low0;
    }
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  swap_last_words();
}

}  // namespace bk::BK_ISA
