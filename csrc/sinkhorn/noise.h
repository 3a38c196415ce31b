// Gumbel noise, as bayes_kernels/_sinkhorn/reference.py defines it.
#pragma once

#include "common/philox.h"
#include "sinkhorn/base2.h"

namespace bk::BK_ISA {

// -log(-log(u)), where u comes from each word's top 23 bits and is never 0 or 1.
BK_INLINE void gumbel(const UVec (&words)[4], Vec (&noise)[4]) {
  constexpr float kLn2 = 0.693147181f, kLnLn2 = -0.366512921f;
  BK_UNROLL for (int k = 0; k < 4; ++k)
    noise[k] = bit_cast<Vec>(words[k] >> 9 | 0x3f800000u) - (1.f - 0x1p-24f);
  negative_log2<4>(noise);
  negative_log2<4>(noise);
  BK_UNROLL for (int k = 0; k < 4; ++k) noise[k] = noise[k] * kLn2 - kLnLn2;
}

// Reads the tile of scores at `row` and column vector `c`, adds its noise, and pads it with -inf.
// Element (s, m, i, j) takes word i % 4 of the counter (j, i / 4, m, s).
template <class Layout>
BK_INLINE void read_noisy(const SinkhornProblem& p, const Layout& layout, int64_t row, int64_t c,
                          Vec* tile) {
  layout.read(p.scores, row, c, -kInf, tile);
  const float scale = p.noise_scale;
  if (scale == 0) return;
  constexpr int kGroups = Layout::kRows / 4;
  UVec words[kGroups][4];
  BK_UNROLL for (int group = 0; group < kGroups; ++group) {
    words[group][0] = layout.columns(c);
    words[group][1] = UVec{} + static_cast<uint32_t>(row / 4 + group);
    words[group][2] = layout.matrices();
    words[group][3] = layout.samples();
  }
  philox(words, p.key[0], p.key[1]);
  BK_UNROLL for (int group = 0; group < kGroups; ++group) {
    Vec noise[4];
    gumbel(words[group], noise);
    BK_UNROLL for (int k = 0; k < 4; ++k) tile[4 * group + k] += scale * noise[k];
  }
}

}  // namespace bk::BK_ISA
