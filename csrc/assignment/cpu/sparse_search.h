// Dijkstra's search over lists of pairs. Most searches end in their first row, which therefore
// enters the frontier only if there is a second.
#pragma once

#include "assignment/cpu/frontier.h"
#include "assignment/cpu/sparse_costs.h"

namespace bk::BK_ISA {

template <class T>
class SparseSearch {
 public:
  explicit SparseSearch(const SparseCosts<T>& costs) : costs_(costs), frontier_(costs.columns) {}

  void free_all() { frontier_.free_all(costs_.columns); }
  void take(int32_t j) { frontier_.take(j); }

  BK_INLINE Nearest start(int32_t i) {
    first_row_ = i;
    // A free column's price is 0, and no other's is more.
    const int64_t cheapest = costs_.cheapest[i];
    Nearest nearest{costs_.cost[cheapest], costs_.column[cheapest]};
    if (frontier_.is_free(nearest.column)) return nearest;
    nearest.distance = kDoubleInf;
    for (int64_t k = costs_.start[i]; k < costs_.start[i + 1]; ++k) {
      const int32_t j = costs_.column[k];
      const double distance = costs_.cost[k] - costs_.price[j];
      const bool wins_tie = distance == nearest.distance &&
                            frontier_.is_free(j) >= frontier_.is_free(nearest.column);
      nearest.column = distance < nearest.distance || wins_tie ? j : nearest.column;
      nearest.distance = std::min(distance, nearest.distance);
    }
    return nearest;
  }

  // Settles a matched column, and goes on through its row, i.
  BK_INLINE Nearest advance(Nearest settled, int32_t i, double offset) {
    if (first_row_ >= 0) {
      frontier_.clear();
      offer(std::exchange(first_row_, -1), 0);
    }
    frontier_.settle(settled.column);
    offer(i, offset);
    return frontier_.nearest(frontier_.least_distance());
  }

 private:
  BK_INLINE void offer(int32_t i, double offset) {
    for (int64_t k = costs_.start[i]; k < costs_.start[i + 1]; ++k)
      frontier_.offer(costs_.column[k], (costs_.cost[k] - costs_.price[costs_.column[k]]) + offset);
  }

  const SparseCosts<T>& costs_;
  Frontier frontier_;
  int32_t first_row_ = -1;
};

}  // namespace bk::BK_ISA
