// From distances and estimates to scores.
#pragma once

#include "estimates.h"

namespace bk::BK_ISA {

inline float score(float deviations) {
  return softplus((deviations - kThreshold) / kSoftness) / std::log(2.f);
}

class Deviations {
 public:
  explicit Deviations(const float* level)
      : mean_(level[1]), slope_(1 / std::sqrt(level[2] + 1 / (1 + level[0]))) {}

  float operator()(float log) const { return (log - mean_) * slope_; }

 private:
  const float mean_, slope_;
};

inline void distance_scores(const Problem& p, float* total, float* distance, float* token_total,
                            int threads) {
  constexpr int64_t kShare = 1024;  // rows in a task
  std::fill_n(total, p.batch, 0.f);
  std::fill_n(distance, p.batch, 0.f);
  std::fill_n(token_total, p.batch * p.n, 0.f);
  const Moments<const float> state{p.state, p.d};
  const Streams streams(p, threads);
  const auto logs = log_distances(streams, state, threads);
  for (int s = 0; s < 2; ++s) {
    const Stream& rows = streams[s];
    const bool seen = *state.count(s) > 0;
    const float* estimates = *state.level(2 + s) > 0 ? p.estimates[s] : nullptr;
    const Deviations of_distance(state.level(s)), of_estimate(state.level(2 + s));
    parallel_for(ceil_div(rows.size(), kShare), threads, [&](int64_t task, int) {
      for (int64_t i = task * kShare; i < std::min(rows.size(), (task + 1) * kShare); ++i) {
        const int64_t at = rows.index[i];
        const float far = of_distance(logs[s][i]);
        float found = seen ? score(far) : 0;
        if (s == 0) distance[at] = found;
        if (estimates) {
          const float hard = std::max(of_estimate(std::log(estimates[at])), kLowestEstimate);
          found = score(seen ? (far + hard) / std::sqrt(2.f) : hard);
        }
        (s == 0 ? total : token_total)[at] = found;
      }
    });
  }
}

}  // namespace bk::BK_ISA
