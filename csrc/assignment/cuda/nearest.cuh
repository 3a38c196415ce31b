// Finds the nearest column among those that a block's threads propose, with one barrier.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

namespace bk::cuda {

constexpr int kWarpSize = 32, kMostThreads = 1024, kMostWarps = kMostThreads / kWarpSize;
constexpr uint32_t kAllLanes = 0xffffffffu;

// The lower distance wins, and then the higher rank.
struct Candidate {
  double distance = INFINITY;  // never NaN
  uint32_t rank = 0;

  __device__ bool beats(const Candidate& other) const {
    return distance < other.distance || (distance == other.distance && rank > other.rank);
  }
};

// Maps the bits of doubles to integers in the same order, and back.
__device__ inline int64_t in_order(int64_t bits) { return bits < 0 ? bits ^ INT64_MAX : bits; }

// The hardware reduces 32 bits at a time. Lanes that have lost sit out the later rounds.
__device__ inline Candidate best_of_warp(Candidate own) {
  const int64_t key = in_order(__double_as_longlong(own.distance + 0.0));  // -0 becomes +0
  const int32_t high = static_cast<int32_t>(key >> 32);
  const uint32_t low = static_cast<uint32_t>(key);
  const int32_t best_high = __reduce_min_sync(kAllLanes, high);
  const uint32_t best_low = __reduce_min_sync(kAllLanes, high == best_high ? low : UINT32_MAX);
  const int64_t best = best_high * (int64_t{1} << 32) + best_low;
  return {__longlong_as_double(in_order(best)),
          __reduce_max_sync(kAllLanes, key == best ? own.rank : 0u)};
}

// `board` is kMostWarps of shared memory. Slow warps may still read it after this returns, so it
// must not be passed again before another barrier.
__device__ inline Candidate best_of_block(Candidate own, Candidate* board) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const Candidate best = best_of_warp(own);
  if (lane == 0) board[threadIdx.x / kWarpSize] = best;
  __syncthreads();  // the board is full
  return best_of_warp(lane < blockDim.x / kWarpSize ? board[lane] : Candidate{});
}

}  // namespace bk::cuda
