// Stands in for CUDA's header, so that the unchanged kernels compile and run on the CPU.
//
// Each thread is a fiber. Blocks run one by one, in random order. Within a block, a random warp
// runs as far as it can before another starts, which is what exposes a missing barrier: taking
// turns would hide it. Shared memory starts as garbage, and its unrequested part is poisoned.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

#define __host__
#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(threads, blocks)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
inline double bk_shared[48 * 1024 / sizeof(double)];

namespace emulator {

constexpr unsigned kLanes = 32, kMostThreads = 1024, kStackBytes = 32 * 1024;
enum class Wait { nothing, warp_minimum, barrier, exit };

struct Thread {
  ucontext_t context;
  Wait wait;
  int line;       // of the call at which it waits
  int64_t value;  // what it brings there, and then what it receives
};

inline std::mt19937 random;
inline Thread threads[kMostThreads];
alignas(16) inline char stacks[kMostThreads][kStackBytes];
inline ucontext_t scheduler;
inline std::function<void()> kernel;

inline int64_t wait_for(Wait what, int line, int64_t value) {
  Thread& self = threads[threadIdx.x];
  self.wait = what, self.line = line, self.value = value;
  swapcontext(&self.context, &scheduler);
  return self.value;
}

inline std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

// If these threads all wait at one call, gives each their least value. A GPU might hang otherwise.
inline Wait meet(Thread* group, unsigned count) {
  int64_t least = group->value;
  for (Thread* thread = group; thread < group + count; ++thread) {
    if (thread->wait != group->wait || thread->line != group->line) {
      std::fputs("FAILED: threads wait at different places\n", stderr);
      std::abort();
    }
    least = std::min(least, thread->value);
  }
  for (unsigned t = 0; t < count; ++t) group[t].value = least;
  return group->wait;
}

inline void run_warp(unsigned first) {
  const std::vector<unsigned> lanes = shuffled(kLanes);
  do {
    for (unsigned lane : lanes) {
      threadIdx.x = first + lane;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
  } while (meet(threads + first, kLanes) == Wait::warp_minimum);
}

inline void run_block(size_t shared_bytes) {
  ASAN_UNPOISON_MEMORY_REGION(bk_shared, sizeof bk_shared);
  std::memset(bk_shared, 0xa5, shared_bytes);
  ASAN_POISON_MEMORY_REGION(reinterpret_cast<char*>(bk_shared) + shared_bytes,
                            sizeof bk_shared - shared_bytes);
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&threads[t].context);
    threads[t].context.uc_stack = {stacks[t], 0, kStackBytes};
    makecontext(&threads[t].context, [] { kernel(), wait_for(Wait::exit, 0, 0); }, 0);
    // Given a stack, ASan would clear its red zones at every switch. Here it does so once.
    threads[t].context.uc_stack = {};
    ASAN_UNPOISON_MEMORY_REGION(stacks[t], kStackBytes);
  }
  do {
    for (unsigned warp : shuffled(blockDim.x / kLanes)) run_warp(warp * kLanes);
  } while (meet(threads, blockDim.x) == Wait::barrier);
}

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::wait_for(emulator::Wait::barrier, line, 0);
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return emulator::wait_for(emulator::Wait::barrier, line, !predicate) == 0;
}
template <class T>
T __reduce_min_sync(unsigned, T value, int line = __builtin_LINE()) {
  return emulator::wait_for(emulator::Wait::warp_minimum, line, value);
}
template <class T>
T __reduce_max_sync(unsigned, T value, int line = __builtin_LINE()) {
  return -emulator::wait_for(emulator::Wait::warp_minimum, line, -int64_t{value});
}

inline long long __double_as_longlong(double x) {
  long long bits;
  std::memcpy(&bits, &x, sizeof x);
  return bits;
}
inline double __longlong_as_double(long long bits) {
  double x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}
inline float __fmul_rn(float a, float b) {
  const volatile float rounded = a * b;
  return rounded;
}

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Argument>
cudaError_t cudaLaunchKernel(void (*function)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  using namespace emulator;
  if (!grid.x || !block.x || block.x % kLanes || block.x > kMostThreads ||
      shared_bytes > sizeof bk_shared)
    return cudaErrorInvalidConfiguration;
  gridDim = grid, blockDim = block;
  kernel = [=] { function(*static_cast<Argument*>(arguments[0])); };
  for (unsigned index : shuffled(grid.x)) {
    blockIdx = index;
    run_block(shared_bytes);
  }
  return cudaSuccess;
}
