// The k outputs of a tile, as one shared product plus a band for each pass:
//
//   pass_m[i] = (sum_j e_ij v_j + sum_near w_r e_ij v_j) / (sum_j e_ij + sum_near w_r e_ij)
//
// where e holds the position-free weights and w = expm1(bias).
#pragma once

#include "direct.h"

namespace bk::BK_ISA {

// How each (pass, query) row of a tile is normalised.
struct Totals {
  Buffer<float> inverse;   // [pass][query]: 1 / total, or 0 if the row is empty, unused or direct
  Buffer<uint8_t> direct;  // [pass][query]

  explicit Totals(const Problem& p) : inverse(p.passes * kTile), direct(p.passes * kTile) {}

  BK_INLINE float set(const Tile& tile, int64_t m, int i, float total) {
    const bool live = i < tile.size && tile.total[i] != 0, split = tile.may_split(i, total);
    direct[m * kTile + i] = live && !split;
    return inverse[m * kTile + i] = live && split ? 1 / total : 0;
  }
};

class Passes {
 public:
  Passes(const Tile& tile, DirectRow& direct, Totals& totals)
      : tile_(tile),
        head_(tile.head),
        direct_(direct),
        totals_(totals),
        shared_(kTile * head_.width),
        outputs_(tile.p.passes * kTile * head_.width) {}

  float* row(int64_t m, int i) const { return outputs_ + (m * kTile + i) * head_.width; }

  void compute() {
    gemm(round_up(tile_.size, kGroup), head_.width, tile_.limit, {tile_.kept, 1, kTile},
         head_.values, shared_);
    if (tile_.p.dropout_threshold) add_bands<true>(0);
    else add_bands<false>(0);
    for (int64_t m = 0; m < tile_.p.passes; ++m)
      for (int i = 0; i < tile_.size; ++i)
        if (totals_.direct[m * kTile + i]) direct_.attend(m, i, row(m, i));
  }

  // Query i's mean and population variance. Passes that agree give exactly zero.
  BK_INLINE void moments(int i, float* mean, float* variance) const {
    const int64_t k = tile_.p.passes, step = kTile * head_.width;
    const float share = 1.f / k;
    for (int64_t c = 0; c < head_.width; c += kLanes) {
      const float* first = row(0, i) + c;
      const Vec origin = load(first);
      Vec sum{}, squares{};
      for (int64_t m = 1; m < k; ++m) sum += load(first + m * step) - origin;
      const Vec centre = origin + sum * share;
      for (int64_t m = 0; m < k; ++m) {
        const Vec deviation = load(first + m * step) - centre;
        squares += deviation * deviation;
      }
      store(mean + c, centre);
      store(variance + c, squares * share);
    }
  }

 private:
  static constexpr int kGroup = 2;  // queries at a time, so that their latencies overlap

  // Covers the columns from `col` on, with the widest strips that fit.
  template <bool Dropout, int Vectors = 4>
  void add_bands(int64_t col) {
    for (; col + Vectors * kLanes <= head_.width; col += Vectors * kLanes)
      for (int i = 0; i < tile_.size; i += kGroup)
        for (int64_t m = 0; m < tile_.p.passes; ++m) add_band<Dropout, Vectors>(m, i, col);
    if constexpr (Vectors > 1) add_bands<Dropout, Vectors / 2>(col);
  }

  template <bool Dropout, int Vectors>
  BK_INLINE void add_band(int64_t m, int i, int64_t col) {
    const int64_t width = head_.width, band = head_.band;
    const float *values = head_.values + col, *extra = head_.extra;
    const float *weights = tile_.weights + i, *kept = tile_.kept + i;
    const int32_t* near[kGroup];
    Vec sum[kGroup][Vectors] = {}, total[kGroup] = {};
    BK_UNROLL for (int g = 0; g < kGroup; ++g) near[g] = head_.near(m, tile_.tokens[i + g]);
    for (int64_t r = 0; r < band; ++r) {
      const Vec w = splat(extra[r]);
      BK_UNROLL for (int g = 0; g < kGroup; ++g) {
        const int64_t j = near[g][r];
        const Vec factor = w * kept[j * kTile + g];
        total[g] += Dropout ? w * weights[j * kTile + g] : factor;
        BK_UNROLL for (int v = 0; v < Vectors; ++v)
          sum[g][v] += factor * load(values + j * width + v * kLanes);
      }
    }
    BK_UNROLL for (int g = 0; g < kGroup; ++g) {
      const float inverse = totals_.set(tile_, m, i + g, tile_.total[i + g] + total[g][0]);
      const float* shared = shared_ + (i + g) * width + col;
      float* out = row(m, i + g) + col;
      BK_UNROLL for (int v = 0; v < Vectors; ++v)
        store(out + v * kLanes, (load(shared + v * kLanes) + sum[g][v]) * inverse);
    }
  }

  const Tile& tile_;
  const Head& head_;
  DirectRow& direct_;
  Totals& totals_;
  Buffer<float> shared_;   // [query][width]
  Buffer<float> outputs_;  // [pass][query][width]
};

}  // namespace bk::BK_ISA
