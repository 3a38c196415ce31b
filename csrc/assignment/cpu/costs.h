// One matrix's costs and its columns' prices. Costs stay in their own type, T, but all arithmetic
// is in double.
#pragma once

#include "assignment/cpu/doubles.h"

namespace bk::BK_ISA {

template <class T>
struct Costs {
  static constexpr int64_t kSkew = 16;  // spreads a column over the cache's sets

  Costs(int64_t most_rows, int64_t most_columns)
      : values(most_rows * (round_up(most_columns, kLanes) + kSkew)),
        price(round_up(most_columns, kLanes)) {
    resize(most_rows, most_columns);
  }

  void resize(int64_t row_count, int64_t column_count) {
    rows = row_count;
    columns = column_count;
    width = round_up(columns, kLanes);
    stride = width % 128 == 0 ? width + kSkew : width;
  }

  T* row(int64_t i) const { return values + i * stride; }
  T at(int64_t i, int64_t j) const { return row(i)[j]; }

  int64_t rows, columns, width, stride;  // from `columns` to `width`, a row holds +inf
  Buffer<T> values;
  Buffer<double> price;
};

constexpr double kHuge = 0x1p960;  // sums of larger costs might overflow

// The least T that is not below the gate, so a cost is under both or under neither.
template <class T>
T rounded_up(double gate) {
  constexpr double kLargest = std::numeric_limits<T>::max();
  const T near = static_cast<T>(std::clamp(gate, -kLargest, kLargest));
  return near < gate ? std::nextafter(near, T{kInf}) : near;
}

// The column that a search settles next. Among those at the least distance, it is the last free
// one, or else the last: tied costs then stay quadratic. At an infinite distance there is none.
struct Nearest {
  double distance;
  int32_t column;
};

// A settled column's distance: `min` leaves it alone, and nothing equals it.
constexpr double kSettled = std::numeric_limits<double>::quiet_NaN();

// Shortens the distances from `begin` to `end` by paths through a row, which reach column j at
// cost - price + offset. Returns the least unsettled one in every lane.
template <bool First, class T>
BK_INLINE DVec shorten(const T* costs, const double* price, double offset, double* distance,
                       int64_t begin, int64_t end) {
  DVec least[2] = {splat_double(kDoubleInf), splat_double(kDoubleInf)};
  for (int64_t pair = begin; pair < end; pair += kLanes) {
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

}  // namespace bk::BK_ISA
