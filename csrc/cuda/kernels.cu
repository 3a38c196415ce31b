// The two kernels around the solver, and their launches.
#include <algorithm>

#include "cuda/api.h"
#include "cuda/noise.cuh"
#include "cuda/solver.cuh"

// Tests lower these, to take small problems down every path.
#ifndef BK_MOST_SHARED_BYTES
#define BK_MOST_SHARED_BYTES (48 * 1024)  // what a block gets without opting in
#define BK_MOST_BLOCKS 8192               // each takes items in turn
#define BK_MOST_THREADS kMostThreads
#endif

// The boards, and then the solver's vectors if they fit.
extern __shared__ double bk_shared[];

namespace bk::cuda {
namespace {

constexpr int64_t kBoardBytes = 2 * kMostWarps * sizeof(Candidate);
constexpr int64_t kMostSharedBytes = BK_MOST_SHARED_BYTES, kMostBlocks = BK_MOST_BLOCKS;

template <class T>
struct Assignment {
  Batch batch;
  const T* cost;
  int64_t item_stride, row_stride;
  bool maximize;
  int64_t* out;
};

struct Sampling {
  Batch batch;
  const float* scores;
  int64_t matrix_stride, row_stride, column_stride, count;
  const int64_t* key;
  float noise_scale;
  float* out;
};

// kShared is known when compiling, so that shared memory gets its own, faster instructions.
template <bool kShared, class T>
__device__ Solver<T> make_solver(const Batch& batch, Costs<T> cost) {
  char* memory = kShared ? reinterpret_cast<char*>(bk_shared) + kBoardBytes
                         : batch.workspace + blockIdx.x * solver_bytes(batch.columns);
  return {cost, batch.rows, batch.columns, reinterpret_cast<Candidate*>(bk_shared), memory};
}

template <bool kShared, class T>
__global__ void __launch_bounds__(kMostThreads, 1) assignment_kernel(Assignment<T> p) {
  for (int64_t item = blockIdx.x; item < p.batch.items; item += gridDim.x) {
    const Costs<T> cost{p.cost + item * p.item_stride, p.row_stride, p.maximize};
    Solver<T> solver = make_solver<kShared>(p.batch, cost);
    const bool solved = solver.solve();
    for (int32_t i = threadIdx.x; i < p.batch.rows; i += blockDim.x)
      p.out[item * p.batch.rows + i] = solved ? solver.column_of(i) : -1;
    __syncthreads();  // before the next item takes the solver's memory
  }
}

// Element (s, m, i, j) takes word i % 4 of the counter (j, i / 4, m, s).
__device__ void write_noisy_scores(const Sampling& p, int64_t item, float* noisy) {
  const int64_t n = p.batch.columns;
  const uint32_t sample = item / p.count, matrix = item % p.count;
  const float* scores = p.scores + matrix * p.matrix_stride;
  for (uint32_t j = threadIdx.x; j < n; j += blockDim.x)
    for (uint32_t top = 0; top < n; top += 4) {
      uint32_t words[4] = {j, top / 4, matrix, sample};
      if (p.key) philox(words, p.key[0], p.key[1]);
      for (uint32_t word = 0; word < 4; ++word) {
        const int64_t i = top + word;
        // Rounded apart from the sum, as in PyTorch: a fused multiply-add could flip a near tie.
        const float noise = p.key ? __fmul_rn(p.noise_scale, gumbel(words[word])) : 0.f;
        if (i < n) noisy[i * n + j] = scores[i * p.row_stride + j * p.column_stride] + noise;
      }
    }
}

// An item's result holds its noisy scores until they are matched, so there is no other copy.
template <bool kShared>
__global__ void __launch_bounds__(kMostThreads, 1) sampling_kernel(Sampling p) {
  const int64_t n = p.batch.columns;
  for (int64_t item = blockIdx.x; item < p.batch.items; item += gridDim.x) {
    float* matrix = p.out + item * n * n;
    write_noisy_scores(p, item, matrix);
    __syncthreads();  // the scores are whole, and the last item has left the solver's memory
    Solver<float> solver = make_solver<kShared>(p.batch, Costs<float>{matrix, n, true});
    const bool solved = solver.solve();
    for (int32_t j = threadIdx.x; j < n; j += blockDim.x)
      for (int32_t i = 0; i < n; ++i) matrix[i * n + j] = solved ? solver.column_of(i) == j : NAN;
  }
}

bool fits_shared(int32_t columns) {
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

template <class T>
const char* solve_as(const Batch& batch, const View& cost, bool maximize, int64_t* out) {
  const Assignment<T> p{batch, cost.as<T>(), cost.stride[0], cost.stride[1], maximize, out};
  return launch(assignment_kernel<true, T>, assignment_kernel<false, T>, p);
}

}  // namespace

int64_t workspace_bytes(int64_t items, int32_t columns) {
  return fits_shared(columns) ? 0 : std::min(items, kMostBlocks) * solver_bytes(columns);
}

const char* solve(const Batch& batch, const View& cost, bool maximize, int64_t* out) {
  if (cost.dtype == Dtype::f64) return solve_as<double>(batch, cost, maximize, out);
  return solve_as<float>(batch, cost, maximize, out);
}

const char* sample_hard(const Batch& batch, const View& scores, int64_t count, const int64_t* key,
                        float noise_scale, float* out) {
  const int64_t* stride = scores.stride;
  const Sampling p{
      batch, scores.as<float>(), stride[0], stride[1], stride[2], count, key, noise_scale, out};
  return launch(sampling_kernel<true>, sampling_kernel<false>, p);
}

}  // namespace bk::cuda
