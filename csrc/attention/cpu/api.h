// permuted_attention on the CPU. docs/attention.md has the definition and the method.
#pragma once

#include <array>
#include <cstdint>
#include <thread>
#include <vector>

#include "common/tensor.h"

namespace bk {

enum class Reduce { mean, mean_var, pooled, none };

constexpr int64_t kPooledTokens = 16;

// Every size is at least 1, except radius and block.
struct Problem {
  int64_t batch = 0, heads = 0, n = 0, d = 0, passes = 0, radius = 0;
  View query, key, value;  // (B, H, n, d)
  View bias;               // (H, 2R+1) f32
  View positions;          // (k, B, n) i64
  View ranks;              // (B, n) i64, present if block > 0
  View mask;               // (B, H, n, n), boolean or additive; optional
  View query_mask;         // (B, n) boolean; optional. The other queries are never read
  int64_t block = 0;       // N of `relaxed`, or 0 if its gradient is not wanted
  float log_cap = 0;       // bounds the bias and the log weights in that gradient
  std::array<uint32_t, 2> dropout_key = {};
  int32_t dropout_threshold = 0;  // a weight is kept if its 16 random bits are at least this
  float dropout_scale = 1;
  bool causal = false;
  float scale = 1;
  Reduce reduce = Reduce::mean;
};

// The results of the forward pass, or their gradients.
struct Outputs {
  View out;  // (k, B, H, n, d) if the passes are not reduced, else (1, B, H, n, d)
  View var;  // (B, H, n, d) f32; optional
  float* sums = nullptr;  // if the moments are pooled: see pooled_sums.h
};

struct Gradients {
  View query, key, value;  // (B, H, n, d)
  View bias, relaxed;      // (H, 2R+1) and (k, N, N), contiguous f32
};

struct Kernels {
  // Returns the number of (pass, query) rows that took the direct formula.
  int64_t (*forward)(const Problem&, const Outputs&, int threads);
  void (*backward)(const Problem&, const Outputs& upstream, const Gradients&, int threads);
};

// The kernels trust positions and ranks, so this must hold first.
inline bool indices_are_valid(const Problem& p) {
  std::vector<int64_t> seen_in(p.n, -1);
  int64_t row = 0;
  const auto distinct = [&](const int64_t* values, int64_t step, int64_t lowest) {
    ++row;
    for (int64_t i = 0; i < p.n; ++i) {
      const int64_t value = values[i * step];
      if (value < lowest || value >= p.n) return false;
      if (value < 0) continue;
      if (seen_in[value] == row) return false;
      seen_in[value] = row;
    }
    return true;
  };
  const View &slots = p.positions, &ranks = p.ranks;
  for (int64_t m = 0; m < p.passes; ++m)
    for (int64_t b = 0; b < (slots.stride[1] ? p.batch : 1); ++b)
      if (!distinct(slots.as<int64_t>() + slots.at(m, b), slots.stride[2], 0)) return false;
  for (int64_t b = 0; ranks && b < p.batch; ++b)
    if (!distinct(ranks.as<int64_t>() + ranks.at(b), ranks.stride[1], -1)) return false;
  return true;
}

}  // namespace bk
