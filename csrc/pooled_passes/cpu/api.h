// pooled_passes on the CPU. bayes_kernels/_ops/pooled_passes defines it.
#pragma once

#include <cstdint>

namespace bk {

// Every array is contiguous. k, d and out are at least 1.
struct Problem {
  int64_t k = 0, batch = 0, n = 0, d = 0, out = 0;
  const float *passes = nullptr, *residual = nullptr;  // (k, batch, n, d) and (batch, n, d)
  const float *projection = nullptr, *projection_bias = nullptr;  // (d, d) and (d)
  const float *norm_weight = nullptr, *norm_bias = nullptr;       // (d)
  const float *weight = nullptr, *bias = nullptr;                 // (out, d) and (out)
  const bool* mask = nullptr;  // (batch, n); optional. A token that is false is never read
  float eps = 0;
};

struct Results {
  float *mean = nullptr, *variance = nullptr, *tokens = nullptr;  // (batch, n, d)
  float* peaks = nullptr;                                         // (batch, 1 + k, out)
};

struct Kernels {
  void (*forward)(const Problem&, const Results&, int threads);
};

}  // namespace bk
