// What both passes do with rows: choose them and measure them.
#pragma once

#include "common/sweep.h"

namespace bk::BK_ISA {

struct Rows {
  explicit Rows(const Problem& p) {
    live.reserve(p.rows);
    for (int64_t row = 0; row < p.rows; ++row)
      (!p.mask || p.mask[row] ? live : masked).push_back(row);
  }

  // Writes zeros to the masked rows of a (rows, width) array, if there is one.
  void clear_masked(float* array, int64_t width, int threads) const {
    constexpr int64_t kShare = 256;
    const int64_t count = array ? masked.size() : 0;
    parallel_for(ceil_div(count, kShare), threads, [&](int64_t task, int) {
      for (int64_t i = task * kShare; i < std::min(count, (task + 1) * kShare); ++i)
        std::fill_n(array + masked[i] * width, width, 0.f);
    });
  }

  std::vector<int64_t> live, masked;
};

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

}  // namespace bk::BK_ISA
