// Exact assignment by shortest augmenting paths, vectorised over the columns.
//
// Each column has a price, and each matched row has its lowest cost less price at its own column.
// Costs stay in their own type, T, but all arithmetic is in double.
#pragma once

#include "assignment/doubles.h"

namespace bk::BK_ISA {

template <class T>
class Solver {
 public:
  // Needs rows <= columns.
  Solver(int64_t rows, int64_t columns)
      : rows_(rows), columns_(columns), width_(round_up(columns, kLanes)), cost_(rows * width_),
        price_(width_), distance_(width_), rank_(width_), row_of_(columns), column_of_(rows),
        steps_(rows) {}

  // The caller fills in width() costs for each row, with +inf beyond the last column.
  T* row(int64_t i) const { return cost_ + i * width_; }
  int64_t width() const { return width_; }
  int32_t column_of(int64_t i) const { return column_of_[i]; }

  // False if the costs hold NaN or -inf, or no matching avoids +inf.
  bool solve() {
    for (int64_t i = 0; i < rows_; ++i) level(row(i));
    if (!set_prices()) return false;
    for (int64_t j = 0; j < columns_; ++j) row_of_[j] = -1;
    for (int64_t j = 0; j < width_; ++j) rank_[j] = static_cast<double>(width_ + j);
    for (int32_t i = 0; i < rows_; ++i)
      if (!add_row(i)) return false;
    return true;
  }

 private:
  // One turn of Dijkstra's search: it scanned `row`, and then settled `column`.
  struct Step {
    int32_t row, column;
    double offset;  // a path through the row reaches column j at cost - price + offset
    double distance;
  };

  // A row of huge, nearly equal costs, as padding makes, would round the other rows' away. Costs
  // within a factor of two of the first can lose it exactly, and the best matching is the same.
  void level(T* costs) const {
    const double first = costs[0];
    for (int64_t j = 0; j < columns_; ++j) {
      const double cost = costs[j], gap = std::abs(cost - first);
      const bool close = gap < std::abs(first) && gap < std::abs(cost);
      if (!close && (j == 0 || cost != kDoubleInf)) return;
    }
    for (int64_t j = 0; j < columns_; ++j) costs[j] -= static_cast<T>(first);
  }

  // A square matrix starts from its column minima. Otherwise free columns must share one price.
  bool set_prices() {
    for (int64_t j = 0; j < width_; ++j) price_[j] = kDoubleInf;
    DMask valid = ~DMask{};
    for (int64_t i = 0; i < rows_; ++i) {
      const T* costs = row(i);
      double* price = price_;
      for (int64_t j = 0, end = width_; j < end; j += kDoubleLanes) {
        const DVec cost = load_doubles(costs + j);
        valid &= cost > -kDoubleInf;
        store_doubles(price + j, min(cost, load_doubles(price + j)));
      }
    }
    for (int64_t j = 0; j < width_; ++j)
      if (rows_ < columns_ || price_[j] == kDoubleInf) price_[j] = 0;
    for (int lane = 0; lane < kDoubleLanes; ++lane)
      if (!valid[lane]) return false;
    return true;
  }

  // Searches from a free row to the nearest free column. Each turn settles a matched column, or
  // ends the search, so there are at most `start + 1`.
  bool add_row(int32_t start) {
    int32_t i = start;
    double offset = 0;
    DVec nearest = scan<true>(i, offset);
    for (int64_t turn = 0; nearest[0] < kDoubleInf; ++turn) {
      const int32_t j = column_at(nearest);
      steps_[turn] = {i, j, offset, nearest[0]};
      i = row_of_[j];
      if (i < 0) {
        augment(turn);
        return true;
      }
      distance_[j] = std::numeric_limits<double>::quiet_NaN();  // settled: scans leave it out
      offset = nearest[0] - (row(i)[j] - price_[j]);
      nearest = scan<false>(i, offset);
    }
    return false;
  }

  // Shortens the distances by paths through row i, and returns the least unsettled one.
  template <bool First>
  BK_INLINE DVec scan(int32_t i, double offset) {
    const T* costs = row(i);
    const double* price = price_;
    double* distance = distance_;
    DVec least[2] = {splat_double(kDoubleInf), splat_double(kDoubleInf)};
    for (int64_t pair = 0, end = width_; pair < end; pair += kLanes) {
      BK_UNROLL for (int half = 0; half < 2; ++half) {
        const int64_t j = pair + half * kDoubleLanes;
        DVec through = load_doubles(costs + j) - load_doubles(price + j);
        if constexpr (!First) through = min(through + offset, load_doubles(distance + j));
        store_doubles(distance + j, through);
        least[half] = min(through, least[half]);
      }
    }
    return spread_min(min(least[0], least[1]));
  }

  // Among columns at this distance, a free one ranks highest: tied costs then stay quadratic.
  BK_INLINE int32_t column_at(DVec nearest) const {
    DVec best[2] = {};
    for (int64_t pair = 0; pair < width_; pair += kLanes) {
      BK_UNROLL for (int half = 0; half < 2; ++half) {
        const int64_t j = pair + half * kDoubleLanes;
        const DMask tied = load_doubles(distance_ + j) == nearest;
        const DMask rank = bit_cast<DMask>(load_doubles(rank_ + j));
        best[half] = max(best[half], bit_cast<DVec>(tied & rank));
      }
    }
    const auto rank = static_cast<int64_t>(spread_max(max(best[0], best[1]))[0]);
    return static_cast<int32_t>(rank < width_ ? rank : rank - width_);
  }

  // Moves each row on the path to its next column. The scans keep no predecessors: finding the
  // few on the path again is cheaper.
  void augment(int64_t last) {
    rank_[steps_[last].column] = steps_[last].column;
    for (int64_t turn = last; turn >= 0;) {
      const int32_t j = steps_[turn].column;
      const int64_t from = best_turn_for(j, turn);
      row_of_[j] = steps_[from].row;
      column_of_[steps_[from].row] = j;
      turn = from - 1;  // it settled the column that this row has just left
    }
    for (int64_t turn = 0; turn < last; ++turn)
      price_[steps_[turn].column] += steps_[turn].distance - steps_[last].distance;
  }

  int64_t best_turn_for(int32_t j, int64_t last) const {
    int64_t best = 0;
    double least = kDoubleInf;
    for (int64_t turn = 0; turn <= last; ++turn) {
      const double through = (row(steps_[turn].row)[j] - price_[j]) + steps_[turn].offset;
      best = through < least ? turn : best;
      least = std::min(least, through);
    }
    return best;
  }

  int64_t rows_, columns_, width_;
  Buffer<T> cost_;
  Buffer<double> price_, distance_;
  Buffer<double> rank_;  // the column's index, plus width_ while it is free
  Buffer<int32_t> row_of_, column_of_;
  Buffer<Step> steps_;
};

}  // namespace bk::BK_ISA
