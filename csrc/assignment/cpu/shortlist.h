// A few of a row's cheapest columns, and a floor under the cost less price of all the others.
// Prices only fall, so the floor holds until the matrix is solved.
#pragma once

#include "assignment/cpu/costs.h"

namespace bk::BK_ISA {

template <class T>
struct Shortlist {
  static constexpr int kLength = 16;

  int32_t column[kLength];
  T cost[kLength];
  double floor;  // or NaN, if there is none in fp32's range

  // Each lane keeps the cheapest of its own columns, which needs no branches. They are compared as
  // integers: cost less price in fp32, with the column in place of the lowest bits.
  void build(const T* costs, const double* price, int64_t width) {
    const int32_t low_bits = ~0u >> __builtin_clz(width - 1);
    IVec best[kDepth + 1], columns = iota();
    BK_UNROLL for (int d = 0; d <= kDepth; ++d)
      best[d] = IVec{} + std::numeric_limits<int32_t>::max();
    for (int64_t j = 0; j < width; j += kLanes, columns += kLanes) {
      const int64_t k = j + kDoubleLanes;
      const Vec reduced = to_floats(load_doubles(costs + j) - load_doubles(price + j),
                                    load_doubles(costs + k) - load_doubles(price + k));
      insert((in_order(bit_cast<IVec>(reduced)) & ~low_bits) | columns, best);
    }
    if constexpr (kLanes > kGroups) {  // two lanes make one group
      IVec others[kDepth + 1];
      BK_UNROLL for (int d = 0; d <= kDepth; ++d) {
        const Vec keys = bit_cast<Vec>(best[d]);
        others[d] = bit_cast<IVec>(shuffle<Partner<kGroups>>(keys, keys));
      }
      BK_UNROLL for (int d = 0; d <= kDepth; ++d) insert(others[d], best);
    }
    int32_t keys[kDepth + 1][kLanes];
    std::memcpy(keys, best, sizeof keys);
    for (int k = 0; k < kLength; ++k) {
      column[k] = keys[k / kGroups][k % kGroups] & low_bits;
      cost[k] = costs[column[k]];
    }
    // One step down undoes the rounding to fp32, and the least normal number any flush to zero.
    const int32_t next = *std::min_element(keys[kDepth], keys[kDepth] + kGroups) & ~low_bits;
    floor = bit_cast<float>(in_order(static_cast<int32_t>(next - 1u))) - 0x1p-126;
  }

 private:
  static constexpr int kGroups = std::min(kLanes, 8), kDepth = kLength / kGroups;

  // A float's bits to an integer that sorts as the float does, and back.
  template <class Bits>
  static BK_INLINE Bits in_order(Bits bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

  static BK_INLINE void insert(IVec keys, IVec (&best)[kDepth + 1]) {
    BK_UNROLL for (int d = 0; d <= kDepth; ++d) {
      const IVec old = best[d];
      best[d] = keys < old ? keys : old;
      keys = keys < old ? old : keys;
    }
  }
};

}  // namespace bk::BK_ISA
