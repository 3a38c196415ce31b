// The heads' estimates of the loss: StatisticsEncoderV2 and TokenHead, without their gradients.
#pragma once

#include "distances.h"

namespace bk::BK_ISA {

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A layer norm without weights.
inline void standardise(const float* x, int64_t count, float eps, float* to) {
  Vec sum{};
  sweep(count, [&](Piece piece) BK_SWEEP { sum += piece.of(x); });
  const float mean = reduce_sum(sum) / count;
  sweep(count, [&](Piece piece) BK_SWEEP { piece.put(to, piece.of(x) - mean); });
  const float scale = 1 / std::sqrt(dot(to, to, count) / count + eps);
  sweep(count, [&](Piece piece) BK_SWEEP { piece.put(to, piece.of(to) * scale); });
}

// `room` holds features + width floats.
inline float estimate_of_sample(const Heads& h, int64_t d, int64_t b, float* room) {
  constexpr float kPeaksEps = 1e-5f, kRootHalf = 0.707106781f;
  float *peaks = room, *hidden = room + h.features;
  standardise(h.peaks + b * h.features, h.features, kPeaksEps, peaks);
  for (int64_t u = 0; u < h.width; ++u)
    hidden[u] = dot(h.moments + b * 2 * d, h.of_moments + u * 2 * d, 2 * d) + h.bias[u] +
                dot(peaks, h.of_peaks + u * h.features, h.features);
  standardise(hidden, h.width, h.eps, hidden);
  for (int64_t u = 0; u < h.width; ++u) {
    const float x = hidden[u] * h.norm_weight[u] + h.norm_bias[u];
    hidden[u] = x * std::erfc(-x * kRootHalf) / 2;
  }
  const float score = dot(hidden, h.head_weight, h.width) + *h.head_bias;
  return softplus(score / std::exp(*h.log_temperature));
}

inline void estimates(const Problem& p, const Heads& h, float* of_samples, float* of_tokens,
                      int threads) {
  const int64_t size = scratch_stride(h.features + h.width);
  const Buffer<float> rooms(team_size(threads, p.batch) * size);
  parallel_for(p.batch, threads, [&](int64_t b, int thread) {
    of_samples[b] = estimate_of_sample(h, p.d, b, rooms + thread * size);
    for (int64_t t = b * p.n; t < (b + 1) * p.n; ++t)
      of_tokens[t] = !p.mask || p.mask[t]
                         ? softplus(dot(p.tokens + t * p.d, h.token_weight, p.d) + *h.token_bias)
                         : 0;
  });
}

}  // namespace bk::BK_ISA
