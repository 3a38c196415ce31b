// The pairs that the bias touches: for each pass and query of a tile, its `band` near keys.
// Their entries are copied out as [pass][offset][query], so that lanes are queries here too.
#pragma once

#include "tile.h"

namespace bk::BK_ISA {

class Bands {
 public:
  const int64_t size;     // of a [pass][offset][query] array
  Buffer<float> weights;  // the tile's, at the near keys
  float* kept;            // likewise, after dropout

  explicit Bands(const Tile& tile)
      : size(tile.p.passes * tile.head.band * kTile),
        weights((tile.p.dropout_threshold ? 2 : 1) * size),
        kept(weights + (tile.p.dropout_threshold ? size : 0)),
        tile_(tile),
        head_(tile.head),
        near_(tile.p.passes * kTile) {}

  // Call this after the tile is computed.
  void compute() {
    for (int64_t m = 0; m < tile_.p.passes; ++m)
      for (int i = 0; i < kTile; ++i) near_[m * kTile + i] = head_.near(m, tile_.tokens[i]);
    gather(tile_.weights, weights);
    if (tile_.p.dropout_threshold) gather(tile_.kept, kept);
  }

  // Where offset r of pass m starts.
  int64_t at(int64_t m, int64_t r) const { return (m * head_.band + r) * kTile; }

  // The sum over a pass's offsets of expm1(bias) x, for a vector of queries from i on.
  BK_INLINE Vec weighted_sum(const float* x, int64_t m, int i) const {
    x += at(m, 0) + i;
    Vec sum{};
    for (int64_t r = 0; r < head_.band; ++r) sum += head_.extra[r] * load(x + r * kTile);
    return sum;
  }

  // Copies the near pairs out of a [key][query] matrix.
  BK_NOINLINE void gather(const float* matrix, float* pairs) const {
    for_each_pair(matrix, pairs, [](const float& entry, float& pair) { pair = entry; });
  }

  // Adds to the near pairs of a [key][query] matrix.
  BK_NOINLINE void scatter(const float* pairs, float* matrix) const {
    for_each_pair(matrix, pairs, [](float& entry, const float& pair) { entry += pair; });
  }

 private:
  template <class Entry, class Pair, class Visit>
  BK_INLINE void for_each_pair(Entry* matrix, Pair* pairs, const Visit& visit) const {
    constexpr int kGroup = std::min(8, kLanes);  // as many pointers as stay in registers
    const int64_t band = head_.band;
    for (int first = 0; first < tile_.lanes; first += kGroup)
      for (int64_t m = 0; m < tile_.p.passes; ++m) {
        const int32_t* keys[kGroup];
        BK_UNROLL for (int g = 0; g < kGroup; ++g) keys[g] = near_[m * kTile + first + g];
        Entry* entries = opaque(matrix + first);
        Pair* row = pairs + at(m, 0) + first;
        for (int64_t r = 0; r < band; ++r, row = opaque(row + kTile))
          BK_UNROLL for (int g = 0; g < kGroup; ++g)
            visit(entries[int64_t{keys[g][r]} * kTile + g], row[g]);
      }
  }

  const Tile& tile_;
  const Head& head_;
  Buffer<const int32_t*> near_;  // [pass][query]
};

}  // namespace bk::BK_ISA
