// The k outputs of a tile, as one shared product plus a band for each pass:
//
//   pass_m[i] = (sum_j e_ij v_j + sum_near w_r e_ij v_j) / (sum_j e_ij + sum_near w_r e_ij)
//
// where e holds the position-free weights and w = expm1(bias).
#pragma once

#include "direct.h"
#include "window.h"

namespace bk::BK_ISA {

// Each method needs the tile and its window computed.
class Passes {
 public:
  // With a window: each pass's w e, over its total. It is laid out as the window's factors are.
  Buffer<float> near_weights;

  Passes(const Tile& tile, const Window& window, DirectRow& direct, Totals& totals)
      : near_weights(kTileVectors * window.size),
        tile_(tile),
        head_(tile.head),
        window_(window),
        direct_(direct),
        totals_(totals),
        shared_(kTile * head_.width),
        outputs_(tile.p.passes * kTile * head_.width) {}

  float* row(int64_t m, int i) const {
    return outputs_ + ((i / kLanes * tile_.p.passes + m) * kLanes + i % kLanes) * head_.width;
  }

  BK_NOINLINE void compute() {
    tile_.sum_over_keys(tile_.kept, head_.values, shared_);
    totals_.start();
    if (window_.fits) for (int i = 0; i < tile_.lanes; i += kLanes) add_window(i);
    else if (tile_.p.dropout_threshold) add_bands<true>(0);
    else add_bands<false>(0);
    totals_.for_direct_rows([&](int64_t m, int i) { direct_.attend(m, i, row(m, i)); });
  }

  // The mean and the population variance, as [query][width]. Measuring from the first pass keeps
  // the one-sweep formula accurate, and gives exactly zero where the passes agree.
  void moments(float* mean, float* variance) const {
    constexpr int kVectors = 4;
    const int64_t k = tile_.p.passes, size = kLanes * head_.width;
    const float share = 1.f / k;
    for (int i = 0; i < tile_.lanes; i += kLanes, mean += size, variance += size)
      for (int64_t at = 0; at < size; at += kVectors * kLanes) {
        const float* pass = row(0, i) + at;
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
  BK_NOINLINE void add_window(int i) {
    const int64_t pitch = window_.pitch, count = window_.keys(i).count;
    window_.find_totals(totals_, i);
    for_pass_groups(tile_.p.passes, [&](auto group, int64_t first) BK_INLINE_LAMBDA {
      constexpr int kGroup = group;
      Vec inverse[kGroup];
      BK_UNROLL for (int m = 0; m < kGroup; ++m)
        inverse[m] = load(totals_.inverse + (first + m) * kTile + i);
      const float *w = window_.factors(i) + first * kLanes, *kept = window_.part(tile_.kept, i);
      float* const weights = near_weights + i / kLanes * window_.size + first * kLanes;
      for (int64_t j = 0; j < count; ++j) {
        const Vec e = load(kept + j * kTile);
        BK_UNROLL for (int m = 0; m < kGroup; ++m)
          store(weights + j * pitch + m * kLanes, load(w + j * pitch + m * kLanes) * e * inverse[m]);
      }
      const int64_t width = head_.width;
      const float *shared = shared_, *inverses = totals_.inverse + first * kTile;
      float* const rows = row(first, i);
      window_.sum_values<kGroup>(weights, i, [=](int query) BK_INLINE_LAMBDA {
        return [=](auto& x, int64_t, int64_t col) BK_INLINE_LAMBDA {
          constexpr int kVectors = sizeof x[0] / sizeof(Vec);
          const float* own = shared + query * width + col;
          float* to = rows + (query - i) * width + col;
          BK_UNROLL for (int m = 0; m < kGroup; ++m, to = opaque(to + kLanes * width)) {
            const float scale = inverses[m * kTile + query];
            BK_UNROLL for (int v = 0; v < kVectors; ++v)
              store(to + v * kLanes, x[m][v] + load(own + v * kLanes) * scale);
          }
        };
      });
    });
  }

  // Queries at a time, so that their latencies overlap.
  static constexpr int group(int vectors) { return vectors == 8 ? 1 : 2; }

  // Covers the columns from `first` on, with the widest strips that fit. A row's strips go
  // together, since near values are read from all over the head.
  template <bool Dropout, int Vectors = 8>
  BK_NOINLINE void add_bands(int64_t first) {
    constexpr int64_t kStrip = Vectors * kLanes;
    const int64_t end = first + (head_.width - first) / kStrip * kStrip;
    for (int i = 0; first < end && i < tile_.lanes; i += group(Vectors))
      for (int64_t m = 0; m < tile_.p.passes; ++m)
        for (int64_t col = first; col < end; col += kStrip) add_band<Dropout, Vectors>(m, i, col);
    if constexpr (Vectors > 1)
      if (end < head_.width) add_bands<Dropout, Vectors / 2>(end);
  }

  template <bool Dropout, int Vectors>
  BK_INLINE void add_band(int64_t m, int i, int64_t col) {
    constexpr int kGroup = group(Vectors);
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
  const Window& window_;
  DirectRow& direct_;
  Totals& totals_;
  Buffer<float> shared_;   // [query][width]
  Buffer<float> outputs_;  // [vector][pass][lane][width]
};

}  // namespace bk::BK_ISA
