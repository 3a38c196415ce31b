// Layer normalisation of one row, forward and backward.
#pragma once

#include "common/sweep.h"

namespace bk::BK_ISA {

struct Moments {
  float mean, inverse_std;
};

BK_INLINE Moments moments(const float* x, int64_t width, float eps) {
  Vec sum{}, squares{};
  sweep(width, [&](Piece c) BK_SWEEP { sum += c.of(x); });
  const float mean = reduce_sum(sum) / width;
  sweep(width, [&](Piece c) BK_SWEEP {
    const Vec centred = c.trimmed(c.of(x) - mean);
    squares += centred * centred;
  });
  return {mean, 1 / std::sqrt(reduce_sum(squares) / width + eps)};
}

// `to` may be `x`.
inline void normalise(Norm norm, const float* x, int64_t width, Moments m, float* to) {
  sweep(width, [&](Piece c) BK_SWEEP {
    const Vec y = (c.of(x) - m.mean) * m.inverse_std * c.of(norm.weight);
    c.put(to, norm.bias ? y + c.of(norm.bias) : y);
  });
}

// Takes `upstream` back through the normalisation of `x`, and adds to that one's gradients.
// `to` may be `upstream`.
inline void unnormalise(const float* weight, const float* x, int64_t width, float eps,
                        const float* upstream, float* to, float* grad_weight, float* grad_bias) {
  const Moments m = moments(x, width, eps);
  Vec along_ones{}, along_unit{};
  sweep(width, [&](Piece c) BK_SWEEP {
    const Vec unit = (c.of(x) - m.mean) * m.inverse_std, g = c.of(upstream);
    const Vec pull = g * c.of(weight);
    c.add(grad_weight, g * unit);
    c.add(grad_bias, g);
    along_ones += pull;
    along_unit += c.trimmed(pull * unit);
  });
  const float shift = reduce_sum(along_ones) / width, slope = reduce_sum(along_unit) / width;
  sweep(width, [&](Piece c) BK_SWEEP {
    const Vec unit = (c.of(x) - m.mean) * m.inverse_std;
    c.put(to, (c.of(upstream) * c.of(weight) - shift - slope * unit) * m.inverse_std);
  });
}

}  // namespace bk::BK_ISA
