// What a work item's rows and columns are to add up to.
#pragma once

#include "sinkhorn/cpu/layouts.h"

namespace bk::BK_ISA {

// weight * x, and 0 for a weight of 0 even where x has overflowed.
BK_INLINE Vec weighted(Vec weight, Vec x) { return weight == 0 ? Vec{} : weight * x; }

template <class Layout>
class Sums {
 public:
  explicit Sums(const SinkhornProblem& p)
      : a(Layout::length(p.rows)), b(Layout::length(p.columns)),
        are_one(!p.row_sums && !p.column_sizes && p.rows == p.columns), p_(p) {
    std::fill_n(+b, Layout::length(p.columns), 1.f);
  }

  Buffer<float> a, b;  // of the rows, and of the columns
  const bool are_one;  // in every item

  // False if one is too small or too large for scaling vectors: see Iterations::in_range.
  bool read(const Layout& layout) {
    if constexpr (Layout::kMatrices == 1) {
      if (p_.row_sums)
        return read(p_.row_sums, layout.matrix(), layout.block().rows, a) &&
               read(p_.col_sums, layout.matrix(), layout.block().columns, b);
    }
    layout.equal_row_sums(a);
    return true;
  }

 private:
  static bool read(const View& view, int64_t matrix, int64_t size, float* to) {
    load_row(view, view.at(matrix), view.stride[1], size, to);
    std::fill(to + size, to + round_up(size, kLanes), 0.f);
    int32_t beyond = 0;
    for (int64_t k = 0; k < size; ++k)
      beyond |= (to[k] != 0) & !((to[k] >= 0x1p-40f) & (to[k] <= 0x1p20f));
    return !beyond;
  }

  const SinkhornProblem& p_;
};

}  // namespace bk::BK_ISA
