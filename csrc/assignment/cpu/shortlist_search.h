// Dijkstra's search for large matrices. A turn reads only its row's shortlist. The rest of the row
// waits until the search has gone as far as the row's floor.
//
// So the columns are settled as in FullSearch, in the same order and at the same distances.
#pragma once

#include "assignment/cpu/frontier.h"
#include "assignment/cpu/shortlist.h"

namespace bk::BK_ISA {

template <class T>
class ShortlistSearch {
 public:
  explicit ShortlistSearch(const Costs<T>& costs)
      : costs_(costs), frontier_(costs.width), lists_(costs.rows), listed_(costs.rows),
        waiting_(costs.rows) {}

  void free_all() {
    frontier_.free_all(costs_.width);
    std::fill_n(+listed_, costs_.rows, false);
  }
  void take(int32_t j) { frontier_.take(j); }

  BK_INLINE Nearest start(int32_t i) {
    count_ = 0;
    horizon_ = kDoubleInf;
    frontier_.scan<true>(costs_.row(i), costs_.price, 0);
    return nearest();
  }

  // Settles a matched column, and goes on through its row, i.
  BK_INLINE Nearest advance(Nearest settled, int32_t i, double offset) {
    frontier_.settle(settled.column);
    Shortlist<T>& list = lists_[i];
    if (!listed_[i]) list.build(costs_.row(i), costs_.price, costs_.width);
    listed_[i] = true;
    const Waiting rest{list.floor + offset, offset, i};
    if (rest.distance > settled.distance) {
      const double* price = costs_.price;
      BK_UNROLL for (int k = 0; k < Shortlist<T>::kLength; ++k)
        frontier_.offer(list.column[k], (list.cost[k] - price[list.column[k]]) + offset);
      waiting_[count_++] = rest;
      horizon_ = std::min(horizon_, rest.distance);
    } else {
      scan(rest);
    }
    return nearest();
  }

 private:
  // The rest of a row, which reaches no column before `distance`.
  struct Waiting {
    double distance, offset;
    int32_t row;
  };

  BK_INLINE Nearest nearest() {
    DVec least = frontier_.least_distance();
    if (horizon_ <= least[0]) {
      scan_waiting(least[0]);
      least = frontier_.least_distance();
    }
    return frontier_.nearest(least);
  }

  // Scans the rows that may reach a column at this distance, or sooner.
  BK_NOINLINE void scan_waiting(double distance) {
    int64_t kept = 0;
    double horizon = kDoubleInf;
    for (int64_t k = 0; k < count_; ++k) {
      const Waiting rest = waiting_[k];
      if (rest.distance <= distance) {
        scan(rest);
      } else {
        waiting_[kept++] = rest;
        horizon = std::min(horizon, rest.distance);
      }
    }
    count_ = kept;
    horizon_ = horizon;
  }

  BK_NOINLINE void scan(const Waiting& rest) {
    frontier_.scan<false>(costs_.row(rest.row), costs_.price, rest.offset);
  }

  const Costs<T>& costs_;
  Frontier frontier_;
  Buffer<Shortlist<T>> lists_;
  Buffer<bool> listed_;  // a row's list is built when a search first passes through it
  Buffer<Waiting> waiting_;
  int64_t count_ = 0;
  double horizon_ = kDoubleInf;  // the least distance of those waiting
};

}  // namespace bk::BK_ISA
