// The backward pass when only the mean has a gradient. Every pass then has the same g, so one
// product gives each g . v_j, the bands are scalar work, and no pass's output is needed.
#pragma once

#include "gradient_tile.h"

namespace bk::BK_ISA {

class MeanGradient {
 public:
  explicit MeanGradient(GradientTile& shared)
      : s_(shared), p_(shared.p), head_(shared.head), tile_(shared.tile),
        grad_out_(kTile * head_.width), products_((p_.n + 1) * kTile), mix_((p_.n + 1) * kTile),
        written_(p_.n + 1) {
    fill(mix_, (p_.n + 1) * kTile);
  }

  void compute() {
    find_products();
    s_.totals.start();
    for (int64_t m = 0; m < p_.passes; ++m)
      for (int i = 0; i < kTile; i += kGroup) find_totals(m, i);
    add_shared();
    for (int64_t m = 0; m < p_.passes; ++m)
      for (int i = 0; i < tile_.size; i += kGroup) add_band(m, i);
    gemm(tile_.limit, head_.width, tile_.size, {mix_, kTile, 1}, grad_out_, s_.grad_values, true);
  }

  void finish(Run run) {
    for (int64_t m = 0; run.in_block && m < p_.passes; ++m)
      s_.add_to_block(m, run, [&](int64_t, int64_t at, int) { return load(products_ + at); });
    s_.add_direct_rows(run, [&](int64_t, int i) { return grad_out_ + i * head_.width; });
  }

 private:
  static constexpr int kGroup = 4;  // queries at a time, so that their latencies overlap

  void find_products() {
    for (int i = 0; i < kTile; ++i) {
      float* row = grad_out_ + i * head_.width;
      s_.read_upstream(0, i, row);
      scale_row(row, 1.f / p_.passes, row, head_.width);
    }
    const int64_t limit = tile_.limit;
    if (written_ > limit) fill(products_ + limit * kTile, (written_ - limit) * kTile);
    written_ = limit;
    tile_.multiply(head_.values, limit, grad_out_, products_);
    float* products = products_;
    const float* kept = tile_.kept;
    Vec sum[kTileVectors] = {};
    for (int64_t j = 0; j < limit; ++j)
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t at = j * kTile + v * kLanes;
        const Vec product = load(products + at) * load(kept + at);
        store(products + at, product);
        sum[v] += product;
      }
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) store(product_sums_ + v * kLanes, sum[v]);
  }

  BK_NOINLINE void find_totals(int64_t m, int i) {
    const float *weights = tile_.weights + i, *products = products_ + i, *extra = head_.extra;
    const int32_t* near[kGroup];
    float total[kGroup] = {}, product[kGroup] = {};
    BK_UNROLL for (int g = 0; g < kGroup; ++g) near[g] = head_.near(m, tile_.tokens[i + g]);
    for (int64_t r = 0; r < head_.band; ++r)
      BK_UNROLL for (int g = 0; g < kGroup; ++g) {
        const int64_t at = int64_t{near[g][r]} * kTile + g;
        total[g] += extra[r] * weights[at];
        product[g] += extra[r] * products[at];
      }
    BK_UNROLL for (int g = 0; g < kGroup; ++g) {
      const float inverse = s_.totals.set(m, i + g, tile_.total[i + g] + total[g]);
      s_.centres[m * kTile + i + g] = (product_sums_[i + g] + product[g]) * inverse;
    }
  }

  // The part of every pass that has no bias.
  void add_shared() {
    Vec inverse[kTileVectors] = {}, centre[kTileVectors] = {};
    for (int64_t m = 0; m < p_.passes; ++m)
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t at = m * kTile + v * kLanes;
        inverse[v] += load(s_.totals.inverse + at);
        centre[v] += load(s_.totals.inverse + at) * load(s_.centres + at);
      }
    const float *weights = tile_.weights, *kept = tile_.kept, *products = products_;
    float *grad_scores = s_.grad_scores, *mix = mix_;
    for (int64_t j = 0; j < tile_.limit; ++j)
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t at = j * kTile + v * kLanes;
        store(grad_scores + at, inverse[v] * load(products + at) - centre[v] * load(weights + at));
        store(mix + at, inverse[v] * load(kept + at));
      }
  }

  BK_NOINLINE void add_band(int64_t m, int i) {
    const float *weights = tile_.weights + i, *kept = tile_.kept + i, *products = products_ + i;
    float *grad_scores = s_.grad_scores + i, *mix = mix_ + i;
    const int32_t* near[kGroup];
    float inverse[kGroup], centre[kGroup];
    BK_UNROLL for (int g = 0; g < kGroup; ++g) {
      near[g] = head_.near(m, tile_.tokens[i + g]);
      inverse[g] = s_.totals.inverse[m * kTile + i + g];
      centre[g] = s_.centres[m * kTile + i + g];
    }
    for (int64_t r = 0; r < head_.band; ++r) {
      const float w = head_.extra[r];
      float sum = s_.grad_factor[r];
      BK_UNROLL for (int g = 0; g < kGroup; ++g) {
        const int64_t at = int64_t{near[g][r]} * kTile + g;
        const float derivative = (products[at] - centre[g] * weights[at]) * inverse[g];
        sum += derivative;
        grad_scores[at] += w * derivative;
        mix[at] += w * inverse[g] * kept[at];
      }
      s_.grad_factor[r] = sum;
    }
  }

  GradientTile& s_;
  const Problem& p_;
  const Head& head_;
  const Tile& tile_;
  Buffer<float> grad_out_;  // [query][width]: g
  Buffer<float> products_;  // [key][query]: kept_ij g . v_j
  Buffer<float> mix_;       // [key][query]: the passes' normalised weights, summed
  float product_sums_[kTile];
  int64_t written_;  // products of keys from here on are already zero
};

}  // namespace bk::BK_ISA
