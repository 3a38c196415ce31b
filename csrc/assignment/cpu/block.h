// The part of an item that takes part, as a solver sees it: the longer side is its columns.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

template <class T>
struct Block {
  BK_INLINE Block(const AssignmentProblem& p, int64_t item)
      : data(p.cost.as<T>() + p.cost.at(item)), sign(p.maximize ? -1 : 1) {
    const int64_t r = p.sizes ? p.sizes[item] : p.rows;
    const int64_t c = p.column_sizes ? p.column_sizes[item] : p.sizes ? r : p.columns;
    turned = r > c;
    rows = std::min(r, c), by_row = p.cost.stride[1 + turned];
    columns = std::max(r, c), by_column = p.cost.stride[2 - turned];
  }

  // A cost to minimise.
  T at(int64_t i, int64_t j) const { return sign * data[i * by_row + j * by_column]; }

  Block transposed() const {
    Block other = *this;
    std::swap(other.rows, other.columns);
    std::swap(other.by_row, other.by_column);
    other.turned = !turned;
    return other;
  }

  const T* data;
  T sign;
  bool turned;  // its rows are the item's columns
  int64_t rows, columns, by_row, by_column;
};

}  // namespace bk::BK_ISA
