// The running moments and their scores on the CPU. bayes_kernels/_ops/scores defines them.
#pragma once

#include <cstdint>

namespace bk {

constexpr float kDecay = 0.98f, kRidge = 1e-3f, kMeanTokenWeight = 0.125f, kTiny = 1e-12f;
constexpr float kThreshold = 2.5f, kSoftness = 4, kLowestEstimate = -2, kMostStale = 0.29f;
constexpr int64_t kMostRows = 256;

// Places in the flat tensor. Stream 0 is the samples' mean tokens, and 1 is the tokens.
template <class Float>
struct Moments {
  Float* data;
  int64_t d;

  Float* level(int index) const { return data + 3 * index; }  // count, mean, variance
  Float* count(int stream) const { return data + 12 + stream; }
  Float* mean(int stream) const { return data + 14 + stream * d; }
  Float* covariance(int stream) const { return mean(2) + stream * d * d; }
  Float* whitening(int stream) const { return covariance(2 + stream); }  // lower triangular
  Float* stale() const { return whitening(2); }
  int64_t batch_size() const { return 14 + 2 * d + 2 * d * d; }
  int64_t state_size() const { return batch_size() + 2 * d * d + 1; }
};

// Every array is contiguous, and d is at least 1.
struct Problem {
  int64_t batch = 0, n = 0, d = 0;
  const float* state = nullptr;
  const float* tokens = nullptr;  // (batch, n, d)
  const bool* mask = nullptr;     // (batch, n); optional. A token that is false is never read
  const float* estimates[2] = {};  // (batch) and (batch, n); optional
};

// A layer's two heads, in `eval()`. Every array is contiguous, and every size at least 1.
struct Heads {
  int64_t features = 0, width = 0;
  const float *moments = nullptr, *peaks = nullptr;  // (batch, 2d) and (batch, features)
  const float *of_moments = nullptr, *bias = nullptr;          // (width, 2d) and (width)
  const float* of_peaks = nullptr;                             // (width, features)
  const float *norm_weight = nullptr, *norm_bias = nullptr;    // (width)
  const float *head_weight = nullptr, *head_bias = nullptr;    // (width) and (1)
  const float* log_temperature = nullptr;                      // (1)
  const float *token_weight = nullptr, *token_bias = nullptr;  // (d) and (1)
  float eps = 0;
};

struct Kernels {
  void (*distance_scores)(const Problem&, float* total, float* distance, float* token_total,
                          int threads);
  void (*batch_moments)(const Problem&, float* out, int threads);
  void (*merged_moments)(int64_t d, const float* state, const float* batch, float* out,
                         int threads);
  // Of the loss, (batch) and (batch, n). The problem's state and estimates are not read.
  void (*estimates)(const Problem&, const Heads&, float* of_samples, float* of_tokens, int threads);
};

}  // namespace bk
