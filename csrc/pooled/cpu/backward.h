// One token wins each feature, so only those products are differentiated. Every sum runs in a
// fixed order, whatever the threads.
#pragma once

#include "common/sweep.h"

namespace bk::BK_ISA {

inline void add_scaled(float* to, float factor, const float* from, int64_t width) {
  sweep(width, [&](Piece c) BK_SWEEP { c.add(to, factor * c.of(from)); });
}

inline void backward(const Problem& p, const int32_t* winners, const float* upstream,
                     const Gradients& grads, int threads) {
  // The winner's row of the input, or -1.
  const auto row_of = [&](int64_t b, int64_t c) {
    const int32_t token = winners[b * p.out + c];
    return token < 0 || token >= p.n ? -1 : b * p.n + token;
  };
  parallel_for(grads.input ? p.batch : 0, threads, [&](int64_t b, int) {
    std::fill_n(grads.input + b * p.n * p.in, p.n * p.in, 0.f);
    for (int64_t c = 0; c < p.out; ++c)
      if (const int64_t row = row_of(b, c); row >= 0)
        add_scaled(grads.input + row * p.in, upstream[b * p.out + c], p.weight + c * p.in, p.in);
  });

  constexpr int64_t kShare = 16;  // features in a task
  parallel_for(ceil_div(p.out, kShare), threads, [&](int64_t task, int) {
    const int64_t first = task * kShare, count = std::min(kShare, p.out - first);
    if (grads.weight) std::fill_n(grads.weight + first * p.in, count * p.in, 0.f);
    if (grads.bias) std::fill_n(grads.bias + first, count, 0.f);
    for (int64_t b = 0; b < p.batch; ++b)
      for (int64_t c = first; c < first + count; ++c) {
        const int64_t row = row_of(b, c);
        if (row < 0) continue;
        const float grad = upstream[b * p.out + c];
        if (grads.weight) add_scaled(grads.weight + c * p.in, grad, p.input + row * p.in, p.in);
        if (grads.bias) grads.bias[c] += grad;
      }
  });
}

}  // namespace bk::BK_ISA
