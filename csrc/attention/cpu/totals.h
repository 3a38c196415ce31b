// How each (pass, query) row of a tile is normalised.
#pragma once

#include "tile.h"

namespace bk::BK_ISA {

class Totals {
 public:
  Buffer<float> inverse;  // [pass][query]: 1 / total, or 0 if the row is empty, unused or direct

  explicit Totals(const Tile& tile)
      : inverse(tile.p.passes * kTile), tile_(tile), direct_(tile.p.passes * kTile) {}

  // Call this after the tile is computed, and then `set` once for each row.
  void start() {
    // A negative bias can cancel most of the total, and the rounding error grows by that ratio.
    const float least_share = tile_.p.query.dtype == Dtype::f32 ? 1.f / 2 : 1.f / 64;
    for (int i = 0; i < kTile; ++i)
      least_[i] = is_live(i) && tile_.weights_suffice(i) ? least_share * tile_.total[i] : NAN;
    direct_count_ = 0;
  }

  BK_INLINE float set(int64_t m, int i, float total) {
    if (__builtin_expect(total >= least_[i], true)) return inverse[m * kTile + i] = 1 / total;
    if (is_live(i)) direct_[direct_count_++] = m * kTile + i;
    return inverse[m * kTile + i] = 0;
  }

  // The same for a vector of queries from i on.
  BK_INLINE void set(int64_t m, int i, Vec totals) {
    if (!any(~(totals >= load(least_ + i)))) return store(inverse + m * kTile + i, 1 / totals);
    for (int lane = 0; lane < kLanes; ++lane) set(m, i + lane, totals[lane]);
  }

  // The sum over passes of the inverse totals, for a vector of queries from i on.
  Vec alpha(int i) const {
    Vec sum{};
    for (int64_t m = 0; m < tile_.p.passes; ++m) sum += load(inverse + m * kTile + i);
    return sum;
  }

  bool has_direct_rows() const { return direct_count_ > 0; }

  // Calls visit(m, i) for each row that needs the direct formula.
  template <class Visit>
  void for_direct_rows(const Visit& visit) const {
    for (int64_t row = 0; row < direct_count_; ++row)
      visit(direct_[row] / kTile, direct_[row] % kTile);
  }

 private:
  bool is_live(int i) const { return i < tile_.size && tile_.total[i] != 0; }

  const Tile& tile_;
  float least_[kTile];  // the smallest total at which a query may use the split
  Buffer<int64_t> direct_;
  int64_t direct_count_ = 0;
};

}  // namespace bk::BK_ISA
