// The backward pass when only the mean has a gradient. Every pass then has the same g, so one
// product gives each T_ij = kept_ij g . v_j, and no pass's output is needed. Without the bias,
//
//   the sum over passes of A_m = alpha (T - gamma e),
//
// where alpha is the sum of 1 / Z_m, and gamma is the mean of g . o_m under those weights.
#pragma once

#include "bands.h"
#include "gradient_tile.h"

namespace bk::BK_ISA {

class MeanGradient {
 public:
  explicit MeanGradient(GradientTile& shared)
      : s_(shared), p_(shared.p), head_(shared.head), tile_(shared.tile), bands_(tile_),
        grad_out_(kTile * head_.width), pairs_(bands_.size) {}

  // Leaves the part of `grad_scores` that has no bias.
  void start() {
    find_products();
    bands_.compute();
    s_.totals.start();
    bands_.gather(s_.grad_scores, pairs_);
    for (int i = 0; i < kTile; i += kLanes) find_centres(i);
    replace_products();
  }

  void add_run(Run run) {
    for (int64_t m = 0; run.in_block && m < p_.passes; ++m)
      s_.add_to_block(m, run, [&](int i) {
        const Vec inverse = load(s_.totals.inverse + m * kTile + i), share = share_of(m, i);
        const Vec slope = inverse * (load(gamma_ + i) - load(s_.centres + m * kTile + i));
        const float *grad_scores = s_.grad_scores, *weights = tile_.weights;
        return [=](int64_t, int64_t at) {
          return share * load(grad_scores + at) + slope * load(weights + at);
        };
      });
    s_.add_direct_rows(run, [&](int64_t, int i) { return grad_out_ + i * head_.width; });
  }

  // Adds the bands. The tile's kept weights become the passes' normalised ones, over alpha.
  void finish() {
    find_band_slopes();
    bands_.scatter(pairs_, s_.grad_scores);
    bands_.scatter(bands_.kept, tile_.kept);
    const int64_t width = head_.width;
    for (int i = 0; i < tile_.size; ++i)
      scale_row(grad_out_ + i * width, alpha_[i], grad_out_ + i * width, width);
    tile_.sum_over_queries(tile_.kept, grad_out_, s_.grad_values);
  }

 private:
  // Finishes a block of g . v: stores T, and adds it to the sums.
  struct Weigh {
    const float* kept;
    float *products, *sums;

    template <int Rows, int Vectors>
    BK_INLINE void operator()(Vec (&x)[Rows][Vectors], int64_t key, int64_t i) const {
      BK_UNROLL for (int v = 0; v < Vectors; ++v) {
        Vec column[Rows];
        BK_UNROLL for (int r = 0; r < Rows; ++r) {
          const int64_t at = (key + r) * kTile + i + v * kLanes;
          store(products + at, column[r] = x[r][v] * load(kept + at));
        }
        store(sums + i + v * kLanes, load(sums + i + v * kLanes) + pairwise_sum<Rows>(column));
      }
    }
  };

  void find_products() {
    for (int i = 0; i < kTile; ++i)
      s_.read_upstream(0, i, grad_out_ + i * head_.width, 1.f / p_.passes);
    const int64_t limit = tile_.limit;
    fill(product_sums_, kTile);
    fill(s_.grad_scores + limit * kTile, (head_.count + 1 - limit) * kTile);
    tile_.multiply(head_.values, limit, grad_out_,
                   Weigh{tile_.kept, s_.grad_scores, product_sums_});
  }

  void find_centres(int i) {
    Vec alpha{}, beta{};
    for (int64_t m = 0; m < p_.passes; ++m) {
      s_.totals.set(m, i, load(tile_.total + i) + bands_.weighted_sum(bands_.weights, m, i));
      const Vec inverse = load(s_.totals.inverse + m * kTile + i);
      const Vec centre = (load(product_sums_ + i) + bands_.weighted_sum(pairs_, m, i)) * inverse;
      store(s_.centres + m * kTile + i, centre);
      alpha += inverse;
      beta += inverse * centre;
    }
    store(alpha_ + i, alpha);
    store(over_alpha_ + i, alpha > 0 ? 1 / alpha : Vec{});
    store(gamma_ + i, beta * load(over_alpha_ + i));
  }

  // Pass m's share of alpha, for a vector of queries from i on.
  BK_INLINE Vec share_of(int64_t m, int i) const {
    return load(s_.totals.inverse + m * kTile + i) * load(over_alpha_ + i);
  }

  BK_NOINLINE void replace_products() {
    Vec alpha[kTileVectors], gamma[kTileVectors];
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      alpha[v] = load(alpha_ + v * kLanes);
      gamma[v] = load(gamma_ + v * kLanes);
    }
    const float* weights = tile_.weights;
    float* x = s_.grad_scores;
    for (int64_t at = 0, end = tile_.limit * kTile; at < end;)
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v, at += kLanes)
        store(x + at, alpha[v] * (load(x + at) - gamma[v] * load(weights + at)));
  }

  // Replaces each near pair's T by w A, and its kept weight by w times the pass's share of it.
  BK_NOINLINE void find_band_slopes() {
    const float* weights = bands_.weights;
    float *pairs = pairs_, *kept = bands_.kept;
    for (int64_t r = 0; r < head_.band; ++r) {
      const float w = head_.extra[r];
      Vec sum{};
      for (int64_t m = 0; m < p_.passes; ++m)
        BK_UNROLL for (int i = 0; i < kTile; i += kLanes) {
          const int64_t at = bands_.at(m, r) + i, row = m * kTile + i;
          const Vec derivative = load(s_.totals.inverse + row) *
                                 (load(pairs + at) - load(s_.centres + row) * load(weights + at));
          sum += derivative;
          store(pairs + at, w * derivative);
          store(kept + at, w * share_of(m, i) * load(kept + at));
        }
      s_.grad_factor[r] = reduce_sum(sum);
    }
  }

  GradientTile& s_;
  const Problem& p_;
  const Head& head_;
  const Tile& tile_;
  Bands bands_;
  Buffer<float> grad_out_;  // [query][width]: g
  Buffer<float> pairs_;     // [pass][offset][query]: T
  float product_sums_[kTile], alpha_[kTile], over_alpha_[kTile], gamma_[kTile];
};

}  // namespace bk::BK_ISA
