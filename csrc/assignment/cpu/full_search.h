// Dijkstra's search for small matrices: each turn reads a whole row, and then all the distances.
#pragma once

#include "assignment/cpu/costs.h"

namespace bk::BK_ISA {

template <class T>
class FullSearch {
 public:
  explicit FullSearch(const Costs<T>& costs)
      : costs_(costs), width_(costs.width), distance_(width_), rank_(width_) {}

  void free_all() {
    width_ = costs_.width;
    for (int64_t j = 0; j < width_; ++j) rank_[j] = static_cast<double>(width_ + j);
  }
  void take(int32_t j) { rank_[j] = j; }

  BK_INLINE Nearest start(int32_t i) { return scan<true>(i, 0); }

  // Settles a matched column, and goes on through its row, i.
  BK_INLINE Nearest advance(Nearest settled, int32_t i, double offset) {
    distance_[settled.column] = kSettled;
    return scan<false>(i, offset);
  }

 private:
  template <bool First>
  BK_INLINE Nearest scan(int32_t i, double offset) {
    const DVec least = shorten<First>(costs_.row(i), costs_.price, offset, distance_, 0, width_);
    DVec best[2] = {};
    for (int64_t pair = 0; pair < width_; pair += kLanes) {
      BK_UNROLL for (int half = 0; half < 2; ++half) {
        const int64_t j = pair + half * kDoubleLanes;
        const DMask tied = load_doubles(distance_ + j) == least;
        const DMask rank = bit_cast<DMask>(load_doubles(rank_ + j));
        best[half] = max(best[half], bit_cast<DVec>(tied & rank));
      }
    }
    const auto rank = static_cast<int64_t>(spread_max(max(best[0], best[1]))[0]);
    return {least[0], static_cast<int32_t>(rank < width_ ? rank : rank - width_)};
  }

  const Costs<T>& costs_;
  int64_t width_;
  Buffer<double> distance_;
  Buffer<double> rank_;  // the column's index, plus width_ while it is free
};

}  // namespace bk::BK_ISA
