// The k outputs of a tile, as one shared product plus a band for each pass:
//
//   pass_m[i] = (sum_j e_ij v_j + sum_near w_r e_ij v_j) / (sum_j e_ij + sum_near w_r e_ij)
//
// where e holds the position-free weights and w = expm1(bias).
#pragma once

#include "direct.h"

namespace bk::BK_ISA {

// How each (pass, query) row of a tile is normalised.
class Totals {
 public:
  Buffer<float> inverse;  // [pass][query]: 1 / total, or 0 if the row is empty, unused or direct

  explicit Totals(const Tile& tile)
      : inverse(tile.p.passes * kTile), tile_(tile), direct_(tile.p.passes * kTile) {}

  // Call this after the tile is computed, and then `set` once for each row.
  void start() {
    // A negative bias can cancel most of the total, and the rounding error grows by that ratio.
    const float least_share = tile_.p.query.dtype == Dtype::f32 ? 1.f / 2 : 1.f / 64;
    // Beside a score this large (a mask of the lowest float) the definition rounds the bias away.
    constexpr float kAbsorbs = 1 << 24;
    for (int i = 0; i < kTile; ++i) {
      const bool may_split =
          is_live(i) && !tile_.head.bias_overflows && std::abs(tile_.top[i]) < kAbsorbs;
      least_[i] = may_split ? least_share * tile_.total[i] : NAN;
    }
    direct_count_ = 0;
  }

  BK_INLINE float set(int64_t m, int i, float total) {
    if (__builtin_expect(total >= least_[i], true)) return inverse[m * kTile + i] = 1 / total;
    if (is_live(i)) direct_[direct_count_++] = m * kTile + i;
    return inverse[m * kTile + i] = 0;
  }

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
    gemm(kTile, head_.width, tile_.limit, {tile_.kept, 1, kTile}, head_.values, shared_);
    totals_.start();
    if (tile_.p.dropout_threshold) add_bands<true>(0);
    else add_bands<false>(0);
    totals_.for_direct_rows([&](int64_t m, int i) { direct_.attend(m, i, row(m, i)); });
  }

  // The mean and the population variance, as [query][width]. Measuring from the first pass keeps
  // the one-sweep formula accurate, and gives exactly zero where the passes agree.
  void moments(float* mean, float* variance) const {
    constexpr int kVectors = 4;
    const int64_t k = tile_.p.passes, size = kTile * head_.width;
    const float share = 1.f / k;
    for (int64_t at = 0; at < size; at += kVectors * kLanes) {
      const float* pass = outputs_ + at;
      Vec origin[kVectors], sum[kVectors] = {}, squares[kVectors] = {};
      BK_UNROLL for (int v = 0; v < kVectors; ++v) origin[v] = load(pass + v * kLanes);
      for (int64_t m = 1; m < k; ++m) {
        pass += size;
        BK_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec difference = load(pass + v * kLanes) - origin[v];
          sum[v] += difference;
          squares[v] += difference * difference;
        }
      }
      BK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec shift = sum[v] * share;
        store(mean + at + v * kLanes, origin[v] + shift);
        store(variance + at + v * kLanes, max(Vec{}, squares[v] * share - shift * shift));
      }
    }
  }

 private:
  static constexpr int kGroup = 2;  // queries at a time, so that their latencies overlap

  // Covers the columns from `col` on, with the widest strips that fit.
  template <bool Dropout, int Vectors = 4>
  BK_NOINLINE void add_bands(int64_t col) {
    for (; col + Vectors * kLanes <= head_.width; col += Vectors * kLanes)
      for (int i = 0; i < kTile; i += kGroup)
        for (int64_t m = 0; m < tile_.p.passes; ++m) add_band<Dropout, Vectors>(m, i, col);
    if constexpr (Vectors > 1) add_bands<Dropout, Vectors / 2>(col);
  }

  template <bool Dropout, int Vectors>
  BK_INLINE void add_band(int64_t m, int i, int64_t col) {
    const int64_t width = head_.width, band = head_.band;
    const float *values = opaque(head_.values + col), *extra = head_.extra;
    const float *weights = opaque(tile_.weights + i), *kept = opaque(tile_.kept + i);
    const int32_t* near[kGroup];
    Vec sum[kGroup][Vectors] = {}, total[kGroup] = {};
    BK_UNROLL for (int g = 0; g < kGroup; ++g) near[g] = head_.near(m, tile_.tokens[i + g]);
    for (int64_t r = 0; r < band; ++r) {
      const Vec w = broadcast(extra + r);
      BK_UNROLL for (int g = 0; g < kGroup; ++g) {
        const int64_t j = near[g][r];
        const float* value = opaque(values + j * width);
        const Vec factor = w * broadcast(kept + j * kTile + g);
        total[g] += Dropout ? w * broadcast(weights + j * kTile + g) : factor;
        BK_UNROLL for (int v = 0; v < Vectors; ++v) sum[g][v] += factor * load(value + v * kLanes);
      }
    }
    BK_UNROLL for (int g = 0; g < kGroup; ++g) {
      const float inverse = col ? totals_.inverse[m * kTile + i + g]
                                : totals_.set(m, i + g, tile_.total[i + g] + total[g][0]);
      const float* shared = opaque(shared_ + (i + g) * width + col);
      float* out = opaque(row(m, i + g) + col);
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
