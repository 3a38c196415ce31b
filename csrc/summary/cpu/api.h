// pass_summary on the CPU: the passes' moments and the features, pooled over each sample's tokens.
#pragma once

#include <cstdint>

namespace bk {

// Every array is contiguous. d is at least 1, and m is below 2^31.
struct Problem {
  int64_t batch = 0, n = 0, d = 0, m = 0, c = 0;
  const float *variance = nullptr, *mean = nullptr;  // (batch, rows, d)
  const float* features = nullptr;                   // (batch, m, c)
  const bool* mask = nullptr;                        // (batch, n); optional. It gives the counts
  // Optional, and for the forward pass only: the variance's sums over channels, (batch, n, parts).
  // With it, a row of the moments is a sum over tokens. Without it, `rows` is n.
  const float* by_token = nullptr;
  int64_t rows = n, parts = 0;
};

template <class Float>
struct Results {
  Float* moments = nullptr;       // (batch, 2d)
  Float* peaks = nullptr;         // (batch, c)
  Float* spread = nullptr;        // (batch)
  Float* token_spread = nullptr;  // (batch, n)
};

// Each has the shape of its namesake, and is null if it is not wanted.
struct Gradients {
  float *variance = nullptr, *mean = nullptr, *features = nullptr;
};

struct Kernels {
  void (*forward)(const Problem&, const Results<float>&, int threads);
  // A null upstream gradient stands for zeros. The first token with a peak above 0 takes its own.
  void (*backward)(const Problem&, const Results<const float>& upstream, const Gradients&,
                   int threads);
};

}  // namespace bk
