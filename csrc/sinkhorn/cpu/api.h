// The entry points of sinkhorn and gumbel_sinkhorn.
#pragma once

#include <cstdint>

#include "common/tensor.h"

namespace bk {

// Every count is at least 1. Tensors are fp32, bf16 or fp16. Nothing outside a matrix's block is
// read or written. Sums, `log`, `counts` and errors need one soft sample, with no noise.
struct SinkhornProblem {
  int64_t samples, count, rows, columns;
  View scores;               // (samples, count, rows, columns), with stride 0 over the samples
  View row_sums, col_sums;   // (count, rows) and (count, columns) fp32, or both absent
  View sizes, column_sizes;  // (count) int64, or absent. Without the second, blocks are square
  uint32_t key[2];
  float noise_scale;
  double tau;
  int64_t iterations;
  bool log = false;
  double tol = 0;
  // (samples, count, iterations, rows + columns), or null. `soft` leaves each iteration's vectors
  // here, which spares `backward` the iterations. Matrices that share vectors ignore it.
  float* history = nullptr;
  // (count), in place of `history`. With it, `soft` stops each matrix at `tol`, and leaves the
  // number of its iterations here for `backward`.
  float* counts = nullptr;
};

// Each is contiguous.
struct SinkhornGradients {
  View each;   // (samples, count, rows, columns) fp32
  View total;  // their sum over the samples, or absent
  float *row_sums = nullptr, *col_sums = nullptr;  // both or neither
};

struct Kernels {
  // `out` and `grad_out` are (samples, count, rows, columns). `errors` is (count), or null.
  void (*soft)(const SinkhornProblem& problem, const View& out, float* errors, int threads);
  void (*hard)(const SinkhornProblem& problem, const View& out, int threads);
  void (*backward)(const SinkhornProblem& problem, const View& grad_out,
                   const SinkhornGradients& grads, int threads);
};

}  // namespace bk
