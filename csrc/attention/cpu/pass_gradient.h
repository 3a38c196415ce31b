// The backward pass when each pass has a gradient of its own: one ordinary attention backward
// with the sums of g_m / Z_m and of g_m . o_m / Z_m, plus the bands.
#pragma once

#include "gradient_tile.h"

namespace bk::BK_ISA {

class PassGradient {
 public:
  explicit PassGradient(GradientTile& shared)
      : s_(shared), p_(shared.p), head_(shared.head), tile_(shared.tile),
        passes_(tile_, s_.window, s_.direct, s_.totals), pooled_(kTile * head_.width),
        rows_(2 * head_.width), mean_(kTile * head_.width), variance_(kTile * head_.width),
        block_values_(round_up(std::min(p_.block, p_.n), kLanes) * head_.width),
        block_products_(round_up(std::min(p_.block, p_.n), kLanes) * kTile),
        columns_(head_.width * s_.window.pitch), slopes_(s_.window.size) {}

  void start() {
    passes_.compute();
    if (p_.reduce != Reduce::none) passes_.moments(mean_, variance_);
    fill(pooled_ + tile_.lanes * head_.width, (kTile - tile_.lanes) * head_.width);
    for (int i = 0; i < tile_.lanes; ++i) replace_outputs_by_gradients(i);
    add_shared();
  }

  void add_run(Run run) {
    if (run.in_block) add_to_block(run);
    s_.add_direct_rows(run, [&](int64_t m, int i) { return passes_.row(m, i); });
  }

  void finish() {
    if (s_.window.fits) {
      for (int i = 0; i < tile_.lanes; i += kLanes) add_window(i);
      s_.offset_sums.take(s_.grad_factor);
    } else {
      fill(s_.grad_factor, head_.band);
      add_bands();
    }
  }

 private:
  BK_NOINLINE void replace_outputs_by_gradients(int i) {
    const int64_t width = head_.width, token = tile_.tokens[i];
    float *const grad_out = rows_, *const grad_var = rows_ + width;
    float* const pooled = pooled_ + i * width;
    const float* const mean = mean_ + i * width;
    const bool reduced = p_.reduce != Reduce::none;
    if (reduced) {
      s_.upstream_rows(0).read(token, grad_out, 1.f / p_.passes);
      head_.rows(s_.upstream.var).read(token, grad_var, 2.f / p_.passes);
    }
    float pooled_centre = 0, *row = passes_.row(0, i);
    for (int64_t m = 0; m < p_.passes; ++m, row += kLanes * width) {
      if (!reduced) s_.upstream_rows(m).read(token, grad_out);
      const float inverse = s_.totals.inverse[m * kTile + i];
      Vec product{};
      for (int64_t c = 0; c < width; c += kLanes) {
        const Vec out = load(row + c);
        Vec grad = load(grad_out + c);
        if (reduced) grad += load(grad_var + c) * (out - load(mean + c));
        product += grad * out;
        store(row + c, grad);
        store(pooled + c, m ? load(pooled + c) + inverse * grad : inverse * grad);
      }
      pooled_centre += inverse * (s_.centres[m * kTile + i] = reduce_sum(product));
    }
    pooled_centres_[i] = pooled_centre;
  }

  void add_shared() {
    const float *weights = tile_.weights, *kept = tile_.kept;
    float* grad_scores = s_.grad_scores;
    tile_.multiply(head_.values, tile_.limit, pooled_, Store{grad_scores, kTile});
    Vec centre[kTileVectors];
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) centre[v] = load(pooled_centres_ + v * kLanes);
    for (int64_t j = 0; j < tile_.limit; ++j)
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t at = j * kTile + v * kLanes;
        store(grad_scores + at,
              load(kept + at) * load(grad_scores + at) - centre[v] * load(weights + at));
      }
    tile_.sum_over_queries(tile_.kept, pooled_, s_.grad_values);
  }

  // Two small products, in which the passes and the lanes are one axis.
  BK_NOINLINE void add_window(int i) {
    const Window& window = s_.window;
    const int64_t width = head_.width, pitch = window.pitch;
    const int64_t first = window.keys(i).first, count = window.keys(i).count;
    gemm(count, width, pitch, {passes_.near_weights + i / kLanes * window.size, pitch, 1},
         passes_.row(0, i), s_.grad_values + first * width, true);
    for (int64_t m = 0; m < p_.passes; ++m)
      to_columns(passes_.row(m, i), width, columns_ + m * kLanes, pitch);
    gemm(count, pitch, p_.d, {head_.values + first * width, width, 1}, columns_, slopes_);
    fill(slopes_ + count * pitch, pitch);

    const float *weights = window.part<float>(tile_.weights, i), *kept = window.part(tile_.kept, i);
    float* grad_scores = window.part<float>(s_.grad_scores, i);
    for (int64_t m = 0; m < p_.passes; ++m) {
      const Vec inverse = load(s_.totals.inverse + m * kTile + i);
      const Vec centre = load(s_.centres + m * kTile + i);
      const float* w = window.factors(i) + m * kLanes;
      float* slopes = slopes_ + m * kLanes;
      for (int64_t j = 0, at = 0; j < count; ++j, at += kTile) {
        const Vec slope =
            inverse * (load(kept + at) * load(slopes + j * pitch) - centre * load(weights + at));
        store(slopes + j * pitch, slope);
        store(grad_scores + at, load(grad_scores + at) + load(w + j * pitch) * slope);
      }
      s_.offset_sums.add(m, i, slopes, pitch);
    }
  }

  // Rows of up to four vectors get a loop of fixed length, which keeps g in registers.
  template <int Vectors = 4>
  void add_bands() {
    if constexpr (Vectors > 0)
      if (head_.width != Vectors * kLanes) return add_bands<Vectors / 2>();
    for (int64_t m = 0; m < p_.passes; ++m)
      for (int i = 0; i < tile_.size; ++i) add_band<Vectors>(m, i);
  }

  template <int Vectors>
  BK_NOINLINE void add_band(int64_t m, int i) {
    const float inverse = s_.totals.inverse[m * kTile + i], centre = s_.centres[m * kTile + i];
    if (inverse == 0) return;
    const int64_t width = Vectors ? Vectors * kLanes : head_.width, band = head_.band;
    const float *weights = tile_.weights + i, *kept = tile_.kept + i, *extra = head_.extra;
    const float *values = head_.values, *grad_out = passes_.row(m, i);
    float *grad_values = s_.grad_values, *grad_scores = s_.grad_scores + i;
    float* grad_factor = s_.grad_factor;
    const int32_t* near = head_.near(m, tile_.tokens[i]);
    Vec held[Vectors + 1];
    BK_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = load(grad_out + v * kLanes);
    for (int64_t r = 0; r < band; ++r) {
      const int64_t j = near[r];
      const float w = extra[r], weight = kept[j * kTile] * inverse;
      const float* value = opaque(values + j * width);
      float* grad_value = opaque(grad_values + j * width);
      Vec product{};
      _Pragma("GCC unroll 4") for (int64_t v = 0; v < width / kLanes; ++v) {
        const Vec grad = Vectors ? held[v] : load(grad_out + v * kLanes);
        product += grad * load(value + v * kLanes);
        store(grad_value + v * kLanes, load(grad_value + v * kLanes) + w * weight * grad);
      }
      const float derivative = weight * reduce_sum(product) - centre * inverse * weights[j * kTile];
      grad_scores[j * kTile] += w * derivative;
      grad_factor[r] += derivative;
    }
  }

  void add_to_block(Run run) {
    const RelaxedBlock& block = s_.block;
    const int64_t width = head_.width, members = round_up(block.size, kLanes);
    for (int64_t l = 0; l < members; ++l)
      copy_row(head_.values + block.keys[l] * width, 1, block_values_ + l * width, 1, width);
    for (int64_t m = 0; m < p_.passes; ++m) {
      tile_.multiply(block_values_, members, passes_.row(m, 0), Store{block_products_, kTile},
                     p_.passes * kLanes);
      s_.add_to_block(m, run, [&](int i) {
        const Vec inverse = load(s_.totals.inverse + m * kTile + i);
        const Vec centre = load(s_.centres + m * kTile + i);
        const float *weights = tile_.weights, *kept = tile_.kept, *products = block_products_ + i;
        return [=](int64_t l, int64_t at) {
          return (load(kept + at) * load(products + l * kTile) - centre * load(weights + at)) *
                 inverse;
        };
      });
    }
  }

  GradientTile& s_;
  const Problem& p_;
  const Head& head_;
  const Tile& tile_;
  Passes passes_;
  Buffer<float> pooled_;  // [query][width]: the sum of g_m / Z_m
  float pooled_centres_[kTile] = {};
  Buffer<float> rows_;
  Buffer<float> mean_, variance_;  // [query][width]
  Buffer<float> block_values_;    // [member][width]
  Buffer<float> block_products_;  // [member][query]
  Buffer<float> columns_;         // [width][pass][lane]: g_m
  Buffer<float> slopes_;          // [window key][pass][lane]: A_m
};

}  // namespace bk::BK_ISA
