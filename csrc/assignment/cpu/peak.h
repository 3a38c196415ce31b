// The benchmark's probe of the FMA peak. It rides in the smallest library, to spare a build.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// Multiplies and adds in registers alone, and returns how many floating-point operations that was.
inline int64_t multiply_add(int64_t rounds, int threads) {
  constexpr int kChains = kRegisters > 16 ? 16 : 12;  // enough to hide the latency of every unit
  constexpr int kTasksEach = 16;
  parallel_for(int64_t{threads} * kTasksEach, threads, [=](int64_t, int) {
    volatile float opaque = 0x1p-30f;  // so that the compiler can neither fold nor drop the loop
    const Vec rate = splat(opaque);
    Vec x[kChains], total = {};
    BK_UNROLL for (int c = 0; c < kChains; ++c) x[c] = rate + (c + 1.f);
    for (int64_t round = 0; round < rounds; ++round) {
      BK_UNROLL for (int c = 0; c < kChains; ++c) x[c] += x[c] * rate;
    }
    BK_UNROLL for (int c = 0; c < kChains; ++c) total += x[c];
    opaque = reduce_sum(total);
  });
  return rounds * threads * kTasksEach * kChains * kLanes * 2;
}

}  // namespace bk::BK_ISA
