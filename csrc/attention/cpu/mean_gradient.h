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
      : s_(shared), p_(shared.p), head_(shared.head), tile_(shared.tile), window_(shared.window),
        bands_(tile_), grad_out_(kTile * head_.width), pairs_(bands_.size),
        shifts_(p_.passes * kTile), mixed_(3 * window_.size / p_.passes),
        near_products_(kTileVectors * window_.size / p_.passes) {}

  // Leaves the part of `grad_scores` that has no bias.
  void start() {
    find_products();
    s_.totals.start();
    if (!window_.fits) {
      bands_.compute();
      bands_.gather(s_.grad_scores, pairs_);
    }
    for (int i = 0; i < tile_.lanes; i += kLanes) {
      if (window_.fits) sum_window(i);
      else sum_bands(i);
      find_centres(i);
    }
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

  // Adds the bias. The tile's kept weights become the passes' normalised ones, over alpha.
  void finish() {
    if (window_.fits) {
      for (int i = 0; i < tile_.lanes; i += kLanes) add_window(i);
      s_.offset_sums.take(s_.grad_factor);
    } else {
      find_band_slopes();
      bands_.scatter(pairs_, s_.grad_scores);
      bands_.scatter(bands_.kept, tile_.kept);
    }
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
    s_.upstream_rows(0).read(tile_.tokens, kTile, grad_out_, 1.f / p_.passes);
    const int64_t limit = tile_.limit;
    fill(product_sums_, kTile);
    fill(s_.grad_scores + limit * kTile, (head_.count + 1 - limit) * kTile);
    tile_.multiply(head_.values, limit, grad_out_,
                   Weigh{tile_.kept, s_.grad_scores, product_sums_});
  }

  // These two find the totals, and leave the bias's part of each centre's sum in `centres`.
  void sum_bands(int i) {
    for (int64_t m = 0; m < p_.passes; ++m) {
      s_.totals.set(m, i, load(tile_.total + i) + bands_.weighted_sum(bands_.weights, m, i));
      store(s_.centres + m * kTile + i, bands_.weighted_sum(pairs_, m, i));
    }
  }

  BK_NOINLINE void sum_window(int i) {
    window_.find_totals(s_.totals, i);
    window_.weighted_sums(s_.grad_scores, i, [&](int64_t m, Vec sum) BK_INLINE_LAMBDA {
      store(s_.centres + m * kTile + i, sum);
    });
    const float* products = window_.part<float>(s_.grad_scores, i);
    float* copy = near_products(i);
    for (int64_t j = 0; j < window_.keys(i).count; ++j)
      store(copy + j * kLanes, load(products + j * kTile));
  }

  float* near_products(int i) const { return near_products_ + i / kLanes * window_keys() * kLanes; }
  int64_t window_keys() const { return window_.size / window_.pitch; }

  BK_NOINLINE void add_window(int i) {
    const int64_t count = window_.keys(i).count;
    const float *weights = window_.part<float>(tile_.weights, i), *products = near_products(i);
    float *of_inverses = mixed_, *of_shifts = of_inverses + window_keys() * kLanes;
    float *slopes = of_shifts + window_keys() * kLanes;
    store(slopes + count * kLanes, Vec{});
    for (int64_t m = 0; m < p_.passes; ++m) {
      const Vec inverse = load(s_.totals.inverse + m * kTile + i);
      const Vec shift = load(shifts_ + m * kTile + i);
      for (int64_t j = 0; j < count; ++j)
        store(slopes + j * kLanes,
              inverse * load(products + j * kLanes) - shift * load(weights + j * kTile));
      s_.offset_sums.add(m, i, slopes, kLanes);
    }
    window_.mix(s_.totals.inverse, load(over_alpha_ + i), i, of_inverses);
    window_.mix(shifts_, splat(1), i, of_shifts);
    const Vec alpha = load(alpha_ + i);
    float* grad_scores = window_.part<float>(s_.grad_scores, i);
    for (int64_t j = 0; j < count; ++j)
      store(grad_scores + j * kTile,
            load(grad_scores + j * kTile) +
                (alpha * load(of_inverses + j * kLanes) * load(products + j * kLanes) -
                 load(of_shifts + j * kLanes) * load(weights + j * kTile)));
    window_.reweigh(of_inverses, i);
  }

  void find_centres(int i) {
    Vec alpha{}, beta{};
    for (int64_t m = 0; m < p_.passes; ++m) {
      const Vec inverse = load(s_.totals.inverse + m * kTile + i);
      const Vec centre = (load(product_sums_ + i) + load(s_.centres + m * kTile + i)) * inverse;
      store(s_.centres + m * kTile + i, centre);
      store(shifts_ + m * kTile + i, inverse * centre);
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
        for (int i = 0; i < tile_.lanes; i += kLanes) {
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
  const Window& window_;
  Bands bands_;
  Buffer<float> grad_out_;  // [query][width]: g
  Buffer<float> pairs_;     // [pass][offset][query]: T
  Buffer<float> shifts_;    // [pass][query]: g . o_m / Z_m
  Buffer<float> mixed_;     // three of [window key][lane]
  Buffer<float> near_products_;  // [vector][window key][lane]: T
  float product_sums_[kTile], alpha_[kTile] = {}, over_alpha_[kTile], gamma_[kTile] = {};
};

}  // namespace bk::BK_ISA
