// Exact assignment by shortest augmenting paths.
//
// Each column has a price, and each matched row has its lowest cost less price at its own column.
#pragma once

#include "assignment/cpu/full_search.h"
#include "assignment/cpu/shortlist_search.h"

namespace bk::BK_ISA {

template <class T>
class Solver {
 public:
  // Needs most_rows <= most_columns. It starts at that size.
  Solver(int64_t most_rows, int64_t most_columns)
      : costs_(most_rows, most_columns), full_(costs_), minima_(costs_.width),
        matched_(most_columns), levels_(most_rows), row_of_(most_columns), column_of_(most_rows),
        steps_(most_rows) {
    if (most_columns >= kShortlistsFrom) shortlisted_.reset(new ShortlistSearch<T>(costs_));
  }

  // The next problem's size: 1 <= rows <= columns, and neither above the constructor's.
  void resize(int64_t rows, int64_t columns) { costs_.resize(rows, columns); }

  // The caller fills in width() costs for each row, with +inf beyond the last column.
  T* row(int64_t i) const { return costs_.row(i); }
  int64_t width() const { return costs_.width; }
  int32_t column_of(int64_t i) const { return column_of_[i]; }

  // False if the costs hold NaN or -inf, or no matching avoids +inf.
  bool solve() { return match<false>(kDoubleInf); }

  // Any row may be left out, at the cost `gate`: its column is then -1. False for NaN or -inf.
  bool solve_partial(double gate) { return match<true>(gate); }

 private:
  static constexpr int64_t kShortlistsFrom = 320;  // columns

  // One turn of Dijkstra's search: it scanned `row`, and then settled `column`.
  struct Step {
    int32_t row, column;
    double offset;  // a path through the row reaches column j at cost - price + offset
    double distance;
  };

  template <bool Partial>
  bool match(double gate) {
    for (int64_t i = 0; i < costs_.rows; ++i) levels_[i] = level(row(i));
    const bool complete = !Partial && costs_.rows == costs_.columns;
    if (!(complete ? set_prices<true>() : set_prices<false>())) return false;
    return costs_.columns < kShortlistsFrom ? add_rows<Partial>(full_, gate)
                                            : add_rows<Partial>(*shortlisted_, gate);
  }

  // A row of huge, nearly equal costs, as padding makes, would round the other rows' away. Costs
  // within a factor of two of the first can lose it exactly, and the best matching is the same.
  // Returns what the row lost.
  T level(T* costs) const {
    const double first = costs[0];
    for (int64_t j = 0; j < costs_.columns; ++j) {
      const double cost = costs[j], gap = std::abs(cost - first);
      const bool close = gap < std::abs(first) && gap < std::abs(cost);
      if (!close && (j == 0 || cost != kDoubleInf)) return 0;
    }
    for (int64_t j = 0; j < costs_.columns; ++j) costs[j] -= static_cast<T>(first);
    return static_cast<T>(first);
  }

  // If every column will be matched, prices start from the columns' minima. Otherwise the free
  // columns must share one price. False for NaN or -inf.
  template <bool FromMinima>
  bool set_prices() {
    using Lanes = std::conditional_t<std::is_same_v<T, float>, Vec, DVec>;
    constexpr T kInfinity = std::numeric_limits<T>::infinity();
    const int64_t vectors = width() * sizeof(T) / sizeof(Lanes);
    Lanes* const minima = reinterpret_cast<Lanes*>(+minima_);
    if constexpr (FromMinima) std::fill_n(+minima_, width(), kInfinity);
    auto valid = Lanes{} == 0;
    for (int64_t i = 0; i < costs_.rows; ++i) {
      const Lanes* costs = reinterpret_cast<const Lanes*>(row(i));
      for (int64_t k = 0; k < vectors; ++k) {
        valid &= costs[k] > -kInfinity;
        if constexpr (FromMinima) minima[k] = min(costs[k], minima[k]);
      }
    }
    for (int64_t j = 0; j < width(); ++j)
      costs_.price[j] = FromMinima && minima_[j] < kInfinity ? minima_[j] : 0;
    for (size_t lane = 0; lane < sizeof(Lanes) / sizeof(T); ++lane)
      if (!valid[lane]) return false;
    return true;
  }

  template <bool Partial, class Search>
  bool add_rows(Search& search, double gate) {
    std::fill_n(+row_of_, costs_.columns, -1);
    search.free_all();
    for (int32_t i = 0; i < costs_.rows; ++i)
      if (!add_row<Partial>(i, search, gate) || (i % 16 == 15 && interrupted())) return false;
    return true;
  }

  // Searches from a free row to the nearest free column. Each turn settles a matched column, or
  // ends the search, so there are at most `start + 1`.
  //
  // In a partial matching, it may be shorter to end at a row, and pay the gate to leave it out.
  // The gate is only compared, and never enters a price, so a huge one rounds nothing away.
  template <bool Partial, class Search>
  BK_INLINE bool add_row(int32_t start, Search& search, double gate) {
    int32_t i = start;
    double offset = 0;
    double leaving = -levels_[i];  // the shortest path that leaves a row out, less the gate
    int64_t turn = 0, leaving_turn = -1;  // it settled that row's column
    Nearest nearest = search.start(i);
    for (; nearest.distance < (Partial ? gate + leaving : kDoubleInf); ++turn) {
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
    }
    return Partial;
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
      matched_[j] = row(i)[j];
      turn = from - 1;  // it settled the column that this row has just left
    }
    for (int64_t turn = 0; turn < last; ++turn)
      costs_.price[steps_[turn].column] += steps_[turn].distance - steps_[last].distance;
  }

  // The first turn that reached column j at the distance at which turn `last` settled it.
  int64_t best_turn_for(int32_t j, int64_t last) const {
    int64_t turn = 0;
    while (turn < last &&
           costs_.reduced(steps_[turn].row, j) + steps_[turn].offset > steps_[last].distance)
      ++turn;
    return turn;
  }

  Costs<T> costs_;
  FullSearch<T> full_;
  std::unique_ptr<ShortlistSearch<T>> shortlisted_;  // if a problem may be large enough
  Buffer<T> minima_, matched_;  // each column's least cost, and its cost in its own row
  Buffer<T> levels_;            // what each row has lost: see `level`
  Buffer<int32_t> row_of_, column_of_;
  Buffer<Step> steps_;
};

}  // namespace bk::BK_ISA
