// Launches a kernel whose blocks each run a solver. Hard Sinkhorn samples use it too.
#pragma once

#include <algorithm>

#include "assignment/cuda/batch.h"
#include "assignment/cuda/solver.cuh"

// Tests lower these, to take small problems down every path.
#ifndef BK_MOST_SHARED_BYTES
#define BK_MOST_SHARED_BYTES (48 * 1024)  // what a block gets without opting in
#define BK_MOST_BLOCKS 8192               // each takes items in turn
#define BK_MOST_THREADS kMostThreads
#endif

// The boards, and then the solver's vectors if they fit.
extern __shared__ double bk_shared[];

namespace bk::cuda {

constexpr int64_t kBoardBytes = 2 * kMostWarps * sizeof(Candidate);
constexpr int64_t kMostSharedBytes = BK_MOST_SHARED_BYTES, kMostBlocks = BK_MOST_BLOCKS;

// kShared is known when compiling, so that shared memory gets its own, faster instructions.
// The size may be less than the batch's: 0 <= rows <= columns.
template <bool kShared, class T>
__device__ Solver<T> make_solver(const Batch& batch, Costs<T> cost, int32_t rows, int32_t columns) {
  char* memory = kShared ? reinterpret_cast<char*>(bk_shared) + kBoardBytes
                         : batch.workspace + blockIdx.x * solver_bytes(batch.columns);
  return {cost, rows, columns, reinterpret_cast<Candidate*>(bk_shared), memory};
}

template <bool kShared, class T>
__device__ Solver<T> make_solver(const Batch& batch, Costs<T> cost) {
  return make_solver<kShared>(batch, cost, batch.rows, batch.columns);
}

inline bool fits_shared(int32_t columns) {
  return kBoardBytes + solver_bytes(columns) <= kMostSharedBytes;
}

template <class Problem>
const char* launch(void (*in_shared)(Problem), void (*in_workspace)(Problem), Problem p) {
  const Batch& batch = p.batch;
  const bool shared = fits_shared(batch.columns);
  const dim3 blocks(std::min(batch.items, kMostBlocks));
  const dim3 threads(std::min<int64_t>(round_up(batch.columns, kWarpSize), BK_MOST_THREADS));
  const size_t bytes = kBoardBytes + (shared ? solver_bytes(batch.columns) : 0);
  void* arguments[] = {&p};
  const cudaError_t error = cudaLaunchKernel(shared ? in_shared : in_workspace, blocks, threads,
                                             arguments, bytes, cudaStream_t(batch.stream));
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // clears it, or PyTorch's next check would report it again
  return cudaGetErrorString(error);
}

// A library has one unit that includes this file.
int64_t workspace_bytes(int64_t items, int32_t columns) {
  return fits_shared(columns) ? 0 : std::min(items, kMostBlocks) * solver_bytes(columns);
}

}  // namespace bk::cuda
