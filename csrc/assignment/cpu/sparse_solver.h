// Exact partial assignment where a gate leaves few pairs.
#pragma once

#include "assignment/cpu/matching.h"
#include "assignment/cpu/sparse_search.h"

namespace bk::BK_ISA {

template <class T>
class SparseSolver {
 public:
  SparseSolver(int64_t most_rows, int64_t most_columns)
      : costs_(most_rows, most_columns), search_(costs_), matching_(costs_) {}

  // False if the block does not suit it: see SparseCosts::read.
  bool solve(const Block<T>& block, double gate) {
    if (!costs_.read(block, rounded_up<T>(gate))) return false;
    const bool alike = costs_.largest < 1024 * costs_.smallest;  // so no row can swamp another
    matching_.clear_levels();
    for (int64_t i = 0; !alike && i < block.rows; ++i)
      matching_.level(i, costs_.cost + costs_.start[i], costs_.start[i + 1] - costs_.start[i]);
    return matching_.add_rows_greedily(search_, gate, [&](int32_t i) {
      return std::pair(costs_.column[costs_.cheapest[i]], costs_.cost[costs_.cheapest[i]]);
    });
  }

  int32_t column_of(int64_t i) const { return matching_.column_of(i); }

 private:
  SparseCosts<T> costs_;
  SparseSearch<T> search_;
  Matching<T, SparseCosts<T>> matching_;
};

}  // namespace bk::BK_ISA
