// Dijkstra's search over lists of pairs.
#pragma once

#include "assignment/cpu/frontier.h"
#include "assignment/cpu/sparse_costs.h"

namespace bk::BK_ISA {

template <class T>
class SparseSearch {
 public:
  explicit SparseSearch(const SparseCosts<T>& costs) : costs_(costs), frontier_(costs.columns) {}

  void free_unmatched(const int32_t* row_of) { frontier_.free_unmatched(row_of, costs_.columns); }
  void take(int32_t j) { frontier_.take(j); }

  BK_INLINE Nearest start(int32_t i) {
    frontier_.clear();
    return scan(i, 0);
  }

  // Settles a matched column, and goes on through its row, i.
  BK_INLINE Nearest advance(Nearest settled, int32_t i, double offset) {
    frontier_.settle(settled.column);
    return scan(i, offset);
  }

 private:
  BK_INLINE Nearest scan(int32_t i, double offset) {
    for (int64_t k = costs_.start[i]; k < costs_.start[i + 1]; ++k)
      frontier_.offer(costs_.column[k], (costs_.cost[k] - costs_.price[costs_.column[k]]) + offset);
    return frontier_.nearest(frontier_.least_distance());
  }

  const SparseCosts<T>& costs_;
  Frontier frontier_;
};

}  // namespace bk::BK_ISA
