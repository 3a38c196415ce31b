// A matching that grows a row at a time, along shortest augmenting paths.
//
// Each column has a price, and each matched row has its lowest cost less price at its own column.
// `Matrix` gives `rows`, `columns`, `price` and `at(i, j)`. A search finds the nearest columns.
#pragma once

#include "assignment/cpu/costs.h"

namespace bk::BK_ISA {

template <class T, class Matrix>
class Matching {
 public:
  explicit Matching(Matrix& costs)
      : costs_(costs), matched_(costs.columns + 1), levels_(costs.rows),
        row_of_(costs.columns + 1), column_of_(costs.rows), losers_(costs.rows),
        closed_(costs.columns), steps_(costs.rows) {}

  int32_t column_of(int64_t i) const { return column_of_[i]; }

  // Comes before `level`, for each problem.
  void clear_levels() { std::fill_n(+levels_, costs_.rows, 0); }

  // A row of huge, nearly equal costs, as padding makes, would round the other rows' away. Costs
  // within a factor of two of the first allowed one lose it exactly, and the matching is the same.
  BK_INLINE void level(int64_t i, T* costs, int64_t count) {
    while (count && *costs == kDoubleInf) ++costs, --count;
    for (int64_t j = 0; j < count; ++j) {
      const double first = costs[0], cost = costs[j], gap = std::abs(cost - first);
      const bool close = gap < std::abs(first) && gap < std::abs(cost);
      if (!close && cost != kDoubleInf) return;
    }
    const T first = levels_[i] = count ? costs[0] : 0;
    for (int64_t j = 0; j < count; ++j) costs[j] -= first;
  }

  // If it is `Partial`, any row may be left out, at the cost `gate`: its column is then -1.
  // Otherwise false if no matching avoids +inf.
  template <bool Partial, class Search>
  bool add_rows(Search& search, double gate) {
    std::fill_n(+row_of_, costs_.columns, -1);
    search.free_all();
    any_closed_ = false;
    for (int32_t i = 0; i < costs_.rows; ++i)
      if (!add_row<Partial>(i, search, gate) || (i % 16 == 15 && interrupted())) return false;
    return true;
  }

  // A partial matching, from prices of 0. Each column first goes to a row whose cheapest it is,
  // with no branch, and only the rows that lost are searched for. `cheapest(i)` is a column and its
  // cost: the one past the last if the row has none.
  template <class Search, class Cheapest>
  bool add_rows_greedily(Search& search, double gate, const Cheapest& cheapest) {
    const int32_t rows = costs_.rows, none = costs_.columns;
    std::fill_n(+row_of_, none, -1);
    for (int32_t i = 0; i < rows; ++i) {
      const auto [j, cost] = cheapest(i);
      row_of_[j] = i;
      column_of_[i] = j;
      matched_[j] = cost;
    }
    search.free_unmatched(row_of_);
    any_closed_ = false;
    int32_t count = 0;
    for (int32_t i = 0; i < rows; ++i) {
      const int32_t j = column_of_[i];
      losers_[count] = i;
      count += (j != none) & (row_of_[j] != i);
      column_of_[i] = j == none ? -1 : j;
    }
    for (int32_t k = 0; k < count; ++k)
      if (!add_row<true>(losers_[k], search, gate) || (k % 16 == 15 && interrupted())) return false;
    return true;
  }

 private:
  static constexpr int64_t kLongSearch = 32;  // turns

  // One turn of Dijkstra's search: it scanned `row`, and then settled `column`.
  struct Step {
    int32_t row, column;
    double offset;  // a path through the row reaches column j at cost - price + offset
    double distance;
  };

  // Searches from a free row to the nearest free column. Each turn settles a matched column, or
  // ends the search, so there are no more than rows.
  //
  // In a partial matching, it may be shorter to end at a row, and pay the gate to leave it out.
  // The gate is only compared, and never enters a price, so a huge one rounds nothing away.
  template <bool Partial, class Search>
  BK_INLINE bool add_row(int32_t start, Search& search, double gate) {
    int32_t i = start;
    double offset = 0;
    double leaving = -levels_[i];  // the shortest path that leaves a row out, less the gate
    int64_t turn = 0, leaving_turn = -1;  // it settled that row's column
    const double worth = Partial && any_closed_ ? std::min(gate, most_to_gain(start)) : gate;
    Nearest nearest = search.start(i);
    for (; nearest.distance < (Partial ? worth + leaving : kDoubleInf); ++turn) {
      const int32_t j = nearest.column;
      steps_[turn] = {i, j, offset, nearest.distance};
      i = row_of_[j];
      if (i < 0) {
        search.take(j);
        augment(turn, turn);
        return true;
      }
      offset = nearest.distance - (matched_[j] - costs_.price[j]);
      if (Partial && offset - levels_[i] < leaving) {
        leaving = offset - levels_[i];
        leaving_turn = turn;
      }
      nearest = search.advance(nearest, i, offset);
    }
    if constexpr (Partial) {
      column_of_[leaving_turn < 0 ? start : row_of_[steps_[leaving_turn].column]] = -1;
      augment(leaving_turn, turn - 1);
      if (turn >= kLongSearch && nearest.distance == kDoubleInf) close(turn);
    }
    return Partial;
  }

  // These turns reached all that they could and no free column. No path through theirs ever will.
  BK_NOINLINE void close(int64_t turns) {
    if (!std::exchange(any_closed_, true)) std::fill_n(+closed_, costs_.columns, false);
    for (int64_t turn = 0; turn < turns; ++turn) closed_[steps_[turn].column] = true;
  }

  // A row with only closed columns can at best put another row out, and gain that row's cost less
  // price. Without this bound, each such row would visit every tied column.
  BK_NOINLINE double most_to_gain(int32_t i) const {
    double most = -kDoubleInf;
    for (int64_t j = 0; j < costs_.columns; ++j) {
      if (closed_[j]) most = std::max(most, matched_[j] - costs_.price[j] + levels_[row_of_[j]]);
      else if (costs_.at(i, j) < kDoubleInf) return kDoubleInf;
    }
    return most;
  }

  // Moves each row on the path that turn `end` ended to its next column, and lowers the prices
  // of the columns settled before turn `last`. The scans keep no predecessors: finding the few on
  // the path again is cheaper.
  void augment(int64_t end, int64_t last) {
    for (int64_t turn = end; turn >= 0;) {
      const int32_t j = steps_[turn].column;
      const int64_t from = best_turn_for(j, turn);
      const int32_t i = steps_[from].row;
      row_of_[j] = i;
      column_of_[i] = j;
      matched_[j] = costs_.at(i, j);
      turn = from - 1;  // it settled the column that this row has just left
    }
    for (int64_t turn = 0; turn < last; ++turn)
      costs_.price[steps_[turn].column] += steps_[turn].distance - steps_[last].distance;
  }

  // The first turn that reached column j at the distance at which turn `last` settled it.
  int64_t best_turn_for(int32_t j, int64_t last) const {
    int64_t turn = 0;
    while (turn < last &&
           (costs_.at(steps_[turn].row, j) - costs_.price[j]) + steps_[turn].offset >
               steps_[last].distance)
      ++turn;
    return turn;
  }

  Matrix& costs_;
  Buffer<T> matched_, levels_;  // each column's cost in its own row, and what each row has lost
  Buffer<int32_t> row_of_, column_of_, losers_;
  Buffer<bool> closed_;
  Buffer<Step> steps_;
  bool any_closed_ = false;
};

}  // namespace bk::BK_ISA
