// Hard samples: the exact maximum-weight matching of the noisy scores. They need no iterations.
#pragma once

#include "assignment/cpu/solver.h"
#include "sinkhorn/cpu/layouts.h"
#include "sinkhorn/cpu/noise.h"

namespace bk::BK_ISA {

class HardSampler {
 public:
  explicit HardSampler(const SinkhornProblem& p)
      : p_(p), solver_(std::min(p.rows, p.columns), std::max(p.rows, p.columns)), row_(p.columns),
        panel_(kRows * AlongRows::length(p.columns)) {}

  void run(int64_t item, const View& out) {
    const AlongRows layout(p_, item);
    const auto [rows, columns] = layout.block();
    if (!rows) return;
    const bool tall = rows > columns;  // the solver's rows are the shorter side
    solver_.resize(std::min(rows, columns), std::max(rows, columns));
    load_costs(layout, tall);
    const bool solved = solver_.solve();
    const int64_t sample = item / p_.count, matrix = item % p_.count;
    std::fill_n(+row_, columns, solved ? 0 : std::numeric_limits<float>::quiet_NaN());
    for (int64_t i = 0; i < rows; ++i)
      store_row(out, out.at(sample, matrix, i), out.stride[3], columns, row_);
    const float one = 1;
    for (int64_t k = 0; solved && k < std::min(rows, columns); ++k) {
      const int64_t other = solver_.column_of(k);
      store_row(out, out.at(sample, matrix, tall ? other : k, tall ? k : other), 1, 1, &one);
    }
  }

 private:
  static constexpr int kRows = AlongRows::kRows;

  void load_costs(const AlongRows& layout, bool tall) {
    Vec* const tiles = reinterpret_cast<Vec*>(+panel_);
    const auto [rows, columns] = layout.block();
    for (int64_t row = 0; row < rows; row += kRows) {
      read_noisy(p_, layout, row, tiles);
      for (int64_t c = 0, end = layout.vectors(); c < end; ++c) {
        Vec* const tile = tiles + c * kRows;
        if (tall) transpose(tile);
        const int64_t first = tall ? c * kLanes : row, at = tall ? row : c * kLanes;
        for (int64_t r = 0; r < kRows && first + r < (tall ? columns : rows); ++r)
          store(solver_.row(first + r) + at, -tile[r]);
      }
    }
  }

  const SinkhornProblem& p_;
  Solver<float> solver_;
  Buffer<float> row_, panel_;
};

}  // namespace bk::BK_ISA
