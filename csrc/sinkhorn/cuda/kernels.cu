// Hard samples: the noise and the matching in one kernel.
#include "assignment/cuda/launch.cuh"
#include "sinkhorn/cuda/api.h"
#include "sinkhorn/cuda/noise.cuh"

namespace bk::cuda {
namespace {

struct Sampling {
  Batch batch;
  const float* scores;
  int64_t matrix_stride, row_stride, column_stride, count;
  const int64_t* key;
  float noise_scale;
  float* out;
};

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

}  // namespace

const char* sample_hard(const Batch& batch, const View& scores, int64_t count, const int64_t* key,
                        float noise_scale, float* out) {
  const int64_t* stride = scores.stride;
  const Sampling p{
      batch, scores.as<float>(), stride[0], stride[1], stride[2], count, key, noise_scale, out};
  return launch(sampling_kernel<true>, sampling_kernel<false>, p);
}

}  // namespace bk::cuda
