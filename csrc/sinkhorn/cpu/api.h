// The entry points of sinkhorn and gumbel_sinkhorn.
#pragma once

#include <cstdint>

#include "common/tensor.h"

namespace bk {

// Every count is at least 1. Tensors are fp32, bf16 or fp16.
struct SinkhornProblem {
  int64_t samples, count, n;
  View scores;  // (samples, count, n, n), with stride 0 over the samples
  View sizes;   // (count) int64, or absent. Nothing outside a matrix's block is read or written
  uint32_t key[2];
  float noise_scale;
  double tau;
  int64_t iterations;
  // (samples, count, 2 * iterations, n) fp32 with contiguous rows, or absent. `soft` leaves each
  // iteration's u and v here, which spares `backward` the iterations.
  // Up to n = 16 it is ignored.
  View history = {};
};

struct Kernels {
  // `out` and `grad_out` are (samples, count, n, n).
  void (*soft)(const SinkhornProblem& problem, const View& out, int threads);
  void (*hard)(const SinkhornProblem& problem, const View& out, int threads);
  // Each sample's gradient goes to `each`, which is contiguous fp32. Their sum goes to `total`
  // (count, n, n), which is contiguous too, or absent.
  void (*backward)(const SinkhornProblem& problem, const View& grad_out, const View& each,
                   const View& total, int threads);
};

}  // namespace bk
