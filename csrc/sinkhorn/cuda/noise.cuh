// Gumbel noise, as bayes_kernels/_ops/sinkhorn/reference.py defines it.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

namespace bk::cuda {

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): replaces a counter by its random words.
__device__ inline void philox(uint32_t (&c)[4], uint32_t key0, uint32_t key1) {
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = c[0] * uint64_t{0xD2511F53}, third = c[2] * uint64_t{0xCD9E8D57};
    c[0] = static_cast<uint32_t>(third >> 32) ^ c[1] ^ key0;
    c[1] = static_cast<uint32_t>(third);
    c[2] = static_cast<uint32_t>(first >> 32) ^ c[3] ^ key1;
    c[3] = static_cast<uint32_t>(first);
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

// Noise from a word's top 23 bits. The uniform is exact, and never 0 or 1.
__device__ inline float gumbel(uint32_t word) {
  return -logf(-logf((static_cast<float>(word >> 9) + 0.5f) * 0x1p-23f));
}

}  // namespace bk::cuda
