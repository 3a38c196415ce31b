// fused_linear on the CPU. docs/linear.md has the definition.
#pragma once

#include <array>
#include <cstdint>

namespace bk {

struct Dropout {
  int32_t threshold = 0;  // an element is kept if its 16 random bits are at least this
  float scale = 1;

  explicit operator bool() const { return threshold || scale != 1; }
};

// Every array is contiguous. `in` and `out` are at least 1.
struct Problem {
  int64_t rows = 0, in = 0, out = 0;
  const float* input = nullptr;        // (rows, in)
  const float* weight = nullptr;       // (out, in)
  const float* bias = nullptr;         // (out); optional, as are all below
  const float* residual = nullptr;     // (rows, out)
  const float* norm_weight = nullptr;  // (out); without it there is no normalisation
  const float* norm_bias = nullptr;    // (out)
  const bool* mask = nullptr;          // (rows); a row that is false is never read
  bool relu = false;                   // excludes residual and norm_weight
  float eps = 0;
  Dropout input_dropout, dropout;
  std::array<uint32_t, 2> dropout_key = {};
};

// Each has the shape of its namesake, and is null if it is not wanted.
struct Gradients {
  float *input = nullptr, *weight = nullptr, *bias = nullptr, *residual = nullptr;
  float *norm_weight = nullptr, *norm_bias = nullptr;
};

struct Kernels {
  // `sums`, which is optional, receives the rows before normalisation.
  void (*forward)(const Problem&, float* result, float* sums, int threads);
  // `saved` is the result if there is a ReLU, and the sums if there is normalisation.
  // The problem's bias, residual and norm_bias are not read.
  void (*backward)(const Problem&, const float* saved, const float* upstream, const Gradients&,
                   int threads);
};

}  // namespace bk
