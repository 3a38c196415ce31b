// K = exp(x / tau) as it stands, for a mild matrix: one whose entries are sure to lie within a
// factor of 2^kMildBits of each other.
//
// It needs no maxima, and tau magnifies no rounding by enough to call for doubles. Nor can its
// scaling vectors drift out of range: the ratios within a fixed point v are bounded like those of
// K, and no iteration moves away from one.
#pragma once

#include "sinkhorn/cpu/noise.h"

namespace bk::BK_ISA {

class MildPanels {
 public:
  explicit MildPanels(const SinkhornProblem& p)
      : p_(p), scale_(kLog2e / p.tau),
        power_(p.noise_scale == static_cast<float>(p.tau) ? 1 : p.noise_scale / p.tau),
        largest_score_((kMildBits - kNoiseBits * power_) / (2 * scale_)) {}

  // Whether the options leave room for any scores.
  bool possible() const { return p_.tau >= kSmallestTau && largest_score_ > 0; }

  // Fills the panel at `row`, up to a factor that all panels share. False if it is not mild.
  BK_NOINLINE bool build(const AlongRows& layout, int64_t row, Vec* tiles) const {
    if (!read_scores(layout, row, tiles)) return false;
    const int64_t vectors = layout.vectors();
    for (int64_t c = 0; c < vectors; c += kBlockTiles)
      exponentiate(layout, row, c, std::min(vectors, c + kBlockTiles), tiles + c * kRows);
    layout.clear_padding(row, tiles);
    return true;
  }

 private:
  static constexpr int kRows = AlongRows::kRows, kBlockTiles = 16;
  static constexpr float kMildBits = 64;
  static constexpr float kNoiseBits = 28.1f;  // -log(u) runs from 2^-24 to 2^4.06
  static constexpr double kSmallestTau = 1e-30;  // keeps scale_ finite

  // NaN passes, and then spoils the matrix as it should.
  BK_INLINE bool read_scores(const AlongRows& layout, int64_t row, Vec* tile) const {
    Vec largest[4] = {};
    for (int64_t c = 0, end = layout.vectors(); c < end; ++c, tile += kRows) {
      layout.read(p_.scores, row, c, 0, tile);
      BK_UNROLL for (int r = 0; r < kRows; ++r)
        largest[r % 4] = max(bit_cast<Vec>(bit_cast<UVec>(tile[r]) & 0x7fffffffu), largest[r % 4]);
    }
    return reduce_max(max(max(largest[0], largest[1]), max(largest[2], largest[3]))) <
           largest_score_;
  }

  // With e = -log2(u), the noise's factor in K is e^-power.
  BK_INLINE void exponentiate(const AlongRows& layout, int64_t row, int64_t begin, int64_t end,
                              Vec* x) const {
    const int64_t count = (end - begin) * kRows;
    const float scale = scale_, power = power_;
    if (power == 0) {
      for (int64_t c = begin; c < end; ++c) layout.prefetch(p_.scores, row + kRows, c);
      for (int64_t k = 0; k < count; k += 4) scaled_exp2<4>(x + k, scale);
      return;
    }
    Vec e[kBlockTiles * kRows];
    draw_uniforms(p_, layout, row, begin, end, row + kRows, e);
    for (int64_t k = 0; k < count; k += 4) negative_log2<4>(e + k);
    if (power == 1) {
      for (int64_t k = 0; k < count; k += 4) {
        scaled_exp2<4>(x + k, scale);
        BK_UNROLL for (int i = 0; i < 4; ++i) x[k + i] /= e[k + i];
      }
      return;
    }
    for (int64_t k = 0; k < count; k += 4) negative_log2<4>(e + k);
    for (int64_t k = 0; k < count; k += 4) {
      BK_UNROLL for (int i = 0; i < 4; ++i) x[k + i] = x[k + i] * scale + e[k + i] * power;
      scaled_exp2<4>(x + k, 1);
    }
  }

  const SinkhornProblem& p_;
  float scale_, power_, largest_score_;
};

}  // namespace bk::BK_ISA
