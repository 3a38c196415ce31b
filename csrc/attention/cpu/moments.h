// The passes' mean and variance from a window, without the passes themselves.
//
// With c_m = 1 / Z_m, alpha their sum and u = sum_m c_m w_m / alpha, the weights e (1 + u) give
// B = k mean / alpha in one product with the values. The variance needs k - 1 more, over the window:
//
//   pass_m - pass_0 = (c_m - c_0) B + sum_near (c_m (w_m - u) - c_0 (w_0 - u)) e v
//
// That is exactly zero where the two passes agree.
#pragma once

#include "window.h"

namespace bk::BK_ISA {

class WindowMoments {
 public:
  WindowMoments(const Tile& tile, const Window& window, Totals& totals)
      : tile_(tile), window_(window), totals_(totals), width_(tile.head.width),
        passes_(tile.p.passes), mixed_(window.size / passes_),
        weights_(kTileVectors * window.size), gaps_(passes_ * kTile), sums_(kTile * width_) {}

  // Finds B and, if there is room for it, the variance, as [query][width]. A query's mean is its B
  // times its scale. This spoils the tile's weights, unless it returns false: there is no window,
  // or some row needs the direct formula.
  BK_NOINLINE bool compute(float* shared, float* scales, float* variance) {
    if (!window_.fits) return false;
    totals_.start();
    for (int i = 0; i < tile_.lanes; i += kLanes) window_.find_totals(totals_, i);
    if (totals_.has_direct_rows()) return false;

    for (int i = 0; i < tile_.lanes; i += kLanes) {
      const Vec alpha = totals_.alpha(i), over_alpha = alpha > 0 ? 1 / alpha : Vec{};
      window_.mix(totals_.inverse, over_alpha, i, mixed_);
      if (variance) find_weights(i);
      window_.reweigh(mixed_, i);
      store(scales + i, alpha / static_cast<float>(passes_));
    }
    tile_.sum_over_keys(tile_.kept, tile_.head.values, shared);
    if (variance && passes_ == 1) fill(variance, tile_.size * width_);
    for (int i = 0; variance && i < tile_.lanes; i += kLanes) find_variance(i, shared, variance);
    return true;
  }

 private:
  float* weights(int i) const { return weights_ + i / kLanes * window_.size; }

  BK_NOINLINE void find_weights(int i) {
    const int64_t pitch = window_.pitch, count = window_.keys(i).count;
    const auto weigh = [&](auto group, int64_t first) BK_INLINE_LAMBDA {
      constexpr int kGroup = group;
      const Vec first_inverse = load(totals_.inverse + i);
      Vec inverse[kGroup];
      BK_UNROLL for (int m = 0; m < kGroup; ++m) {
        inverse[m] = load(totals_.inverse + (first + m) * kTile + i);
        store(gaps_ + (first + m) * kTile + i, inverse[m] - first_inverse);
      }
      const float *w = window_.factors(i), *kept = window_.part(tile_.kept, i), *mixed = mixed_;
      float* out = weights(i) + first * kLanes;
      for (int64_t j = 0; j < count; ++j, w += pitch, out += pitch) {
        const Vec e = load(kept + j * kTile), u = load(mixed + j * kLanes);
        const Vec origin = first_inverse * (load(w) - u);
        BK_UNROLL for (int m = 0; m < kGroup; ++m) {
          const Vec own = inverse[m] * (load(w + (first + m) * kLanes) - u);
          // A fused multiply-add would leave the rounding error of equal terms.
          store(out + m * kLanes, (own == origin ? Vec{} : own - origin) * e);
        }
      }
    };
    for_pass_groups(passes_, weigh, 1);
  }

  // Between groups of passes, `variance` holds the sums of squares.
  void find_variance(int i, const float* shared, float* variance) {
    const auto add = [&](auto group, int64_t first) BK_INLINE_LAMBDA {
      constexpr int kGroup = group;
      const bool starts = first == 1, ends = first + kGroup == passes_;
      const float *gaps = gaps_ + first * kTile, share = 1.f / passes_;
      float* const sums = sums_;
      const int64_t width = width_;
      window_.sum_values<kGroup>(weights(i) + first * kLanes, i, [=](int query) BK_INLINE_LAMBDA {
        return [=](auto& x, int64_t, int64_t col) BK_INLINE_LAMBDA {
          constexpr int kVectors = sizeof x[0] / sizeof(Vec);
          BK_UNROLL for (int v = 0; v < kVectors; ++v) {
            const int64_t at = query * width + col + v * kLanes;
            Vec sum{}, squares{};
            BK_UNROLL for (int m = 0; m < kGroup; ++m) {
              const Vec difference = x[m][v] + gaps[m * kTile + query] * load(shared + at);
              sum = m ? sum + difference : difference;
              squares += difference * difference;
            }
            if (!starts) sum += load(sums + at), squares += load(variance + at);
            if (!ends) store(sums + at, sum);
            store(variance + at, ends ? max(Vec{}, (squares - sum * sum * share) * share) : squares);
          }
        };
      });
    };
    for_pass_groups(passes_, add, 1);
  }

  const Tile& tile_;
  const Window& window_;
  Totals& totals_;
  const int64_t width_, passes_;
  Buffer<float> mixed_;    // [key][lane]: u
  Buffer<float> weights_;  // laid out as the window's factors are
  Buffer<float> gaps_;     // [pass][query]: c_m - c_0
  Buffer<float> sums_;     // [query][width]: of the differences
};

}  // namespace bk::BK_ISA
