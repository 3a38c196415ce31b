// pooled_linear on the CPU: each feature's maximum of relu(linear(input)) over the real tokens.
#pragma once

#include <cstdint>

namespace bk {

// Every array is contiguous. `in` and `out` are at least 1, and n is below 2^31.
struct Problem {
  int64_t batch = 0, n = 0, in = 0, out = 0;
  const float* input = nullptr;   // (batch, n, in)
  const float* weight = nullptr;  // (out, in)
  const float* bias = nullptr;    // (out); optional
  const bool* mask = nullptr;     // (batch, n); optional. A token that is false is never read
};

// Each has the shape of its namesake, and is null if it is not wanted.
struct Gradients {
  float *input = nullptr, *weight = nullptr, *bias = nullptr;
};

struct Kernels {
  // Both results are (batch, out). A winner is the first token with the peak, or -1 if that is 0.
  void (*forward)(const Problem&, float* peaks, int32_t* winners, int threads);
  // A winner outside 0...n-1 passes no gradient.
  void (*backward)(const Problem&, const int32_t* winners, const float* upstream, const Gradients&,
                   int threads);
};

}  // namespace bk
