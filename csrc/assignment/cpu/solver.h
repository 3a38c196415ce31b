// Exact assignment of a whole matrix, which its caller fills in.
#pragma once

#include "assignment/cpu/full_search.h"
#include "assignment/cpu/matching.h"
#include "assignment/cpu/shortlist_search.h"

namespace bk::BK_ISA {

template <class T>
class Solver {
 public:
  // Needs most_rows <= most_columns. It starts at that size.
  Solver(int64_t most_rows, int64_t most_columns)
      : costs_(most_rows, most_columns), full_(costs_), matching_(costs_), minima_(costs_.width) {
    if (most_columns >= kShortlistsFrom) shortlisted_.reset(new ShortlistSearch<T>(costs_));
  }

  // The next problem's size: 1 <= rows <= columns, and neither above the constructor's.
  void resize(int64_t rows, int64_t columns) { costs_.resize(rows, columns); }

  // The caller fills in width() costs for each row, with +inf beyond the last column.
  T* row(int64_t i) const { return costs_.row(i); }
  int64_t width() const { return costs_.width; }
  int32_t column_of(int64_t i) const { return matching_.column_of(i); }

  // False if the costs hold NaN or -inf, or no matching avoids +inf.
  bool solve() { return match<false>(kDoubleInf); }

  // Any row may be left out, at the cost `gate`: its column is then -1. False for NaN or -inf.
  bool solve_partial(double gate) { return match<true>(gate); }

 private:
  static constexpr int64_t kShortlistsFrom = 320;  // columns

  template <bool Partial>
  bool match(double gate) {
    matching_.clear_levels();
    for (int64_t i = 0; i < costs_.rows; ++i) matching_.level(i, row(i), costs_.columns);
    const bool complete = !Partial && costs_.rows == costs_.columns;
    if (!(complete ? set_prices<true>() : set_prices<false>())) return false;
    if (costs_.columns < kShortlistsFrom) return matching_.template add_rows<Partial>(full_, gate);
    return matching_.template add_rows<Partial>(*shortlisted_, gate);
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

  Costs<T> costs_;
  FullSearch<T> full_;
  std::unique_ptr<ShortlistSearch<T>> shortlisted_;  // if a problem may be large enough
  Matching<T, Costs<T>> matching_;
  Buffer<T> minima_;  // each column's least cost
};

}  // namespace bk::BK_ISA
