// Hard samples: the exact maximum-weight matching of the noisy scores. They need no iterations.
#pragma once

#include "assignment/cpu/solver.h"
#include "sinkhorn/cpu/layouts.h"
#include "sinkhorn/cpu/noise.h"

namespace bk::BK_ISA {

class HardSampler {
 public:
  explicit HardSampler(const SinkhornProblem& p)
      : p_(p), solver_(p.n, p.n), row_(p.n), panel_(kRows * AlongRows::length(p.n)) {}

  void run(int64_t item, const View& out) {
    load_costs(AlongRows(p_, item));
    const bool solved = solver_.solve();
    const float background = solved ? 0 : std::numeric_limits<float>::quiet_NaN();
    const int64_t corner = out.at(item / p_.count, item % p_.count);
    const float one = 1;
    std::fill_n(+row_, p_.n, background);
    for (int64_t i = 0; i < p_.n; ++i) {
      const int64_t start = corner + i * out.stride[2];
      store_row(out, start, out.stride[3], p_.n, row_);
      if (solved) store_row(out, start + solver_.column_of(i) * out.stride[3], 1, 1, &one);
    }
  }

 private:
  static constexpr int kRows = AlongRows::kRows;

  void load_costs(const AlongRows& layout) {
    Vec* const tiles = reinterpret_cast<Vec*>(+panel_);
    for (int64_t row = 0; row < p_.n; row += kRows) {
      read_noisy(p_, layout, row, tiles);
      for (int64_t r = 0; r < kRows && row + r < p_.n; ++r)
        for (int64_t c = 0, end = layout.vectors(); c < end; ++c)
          store(solver_.row(row + r) + c * kLanes, -tiles[c * kRows + r]);
    }
  }

  const SinkhornProblem& p_;
  Solver<float> solver_;
  Buffer<float> row_, panel_;
};

}  // namespace bk::BK_ISA
