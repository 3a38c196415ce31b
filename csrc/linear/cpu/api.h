// fused_linear on the CPU. docs/linear.md has the definition.
#pragma once

#include <array>
#include <cstdint>

#include "common/tensor.h"

namespace bk {

struct Dropout {
  int32_t threshold = 0;  // an element is kept if its 16 random bits are at least this
  float scale = 1;

  explicit operator bool() const { return threshold || scale != 1; }
};

// Without a weight there is no normalisation.
struct Norm {
  const float *weight = nullptr, *bias = nullptr;

  explicit operator bool() const { return weight; }
};

// Every array is contiguous, and a View is fp32, bf16 or fp16. `in` and `out` are at least 1.
struct Problem {
  int64_t rows = 0, in = 0, out = 0;
  View input;                       // (rows, in)
  const float* weight = nullptr;    // (out, in)
  const float* bias = nullptr;      // (out); optional, as are all below
  View residual;                    // (rows, out)
  Norm norm, input_norm;            // (out) and (in)
  const bool* mask = nullptr;       // (rows); a row that is false is never read
  bool relu = false, gelu = false;  // each excludes the other, residual and norm
  float eps = 0;
  Dropout input_dropout, dropout;
  std::array<uint32_t, 2> dropout_key = {};
};

// Both are (rows, out). `sums`, which is optional, receives the rows before the norm or the GELU.
struct Results {
  View out, sums;
};

// Both are (rows, out). `saved` is the result after a ReLU, and otherwise the sums.
struct Upstream {
  View saved, grad;
};

// Each has the shape of its namesake, and is null if it is not wanted.
struct Gradients {
  View input, residual;
  float *weight = nullptr, *bias = nullptr, *norm_weight = nullptr, *norm_bias = nullptr;
  float *input_norm_weight = nullptr, *input_norm_bias = nullptr;

  bool reach_input() const { return input || input_norm_weight || input_norm_bias; }
};

// No backward kernel reads the problem's bias, its residual or the last norm's bias.
struct Kernels {
  // The whole op, in fp32.
  void (*forward)(const Problem&, const Results&, int threads);
  void (*backward)(const Problem&, const Upstream&, const Gradients&, int threads);

  // The steps on each side of the caller's own products, which read no weight. `factor` is
  // (live, in) and `product` is (live, out): they hold only the rows that are not masked. Where
  // none is masked, `product` may be the result, and `grad_factor` the input's gradient.
  void (*before)(const Problem&, const View& factor, int threads);
  void (*after)(const Problem&, const View& product, const Results&, int threads);
  // Also fills in the gradients of the bias, the residual and the last norm.
  void (*after_backward)(const Problem&, const Upstream&, const View& grad_product,
                         const Gradients&, int threads);
  // Fills in the gradients of the input and its norm.
  void (*before_backward)(const Problem&, const View& grad_factor, const Gradients&, int threads);
};

}  // namespace bk
