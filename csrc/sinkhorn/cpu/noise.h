// Gumbel noise, as bayes_kernels/_ops/sinkhorn/reference.py defines it.
//
// Each stage is a short loop of its own over a panel, which is in cache. In one long loop, the CPU
// would not see far enough ahead to overlap their chains of dependent instructions.
#pragma once

#include "common/philox.h"
#include "sinkhorn/cpu/base2.h"
#include "sinkhorn/cpu/layouts.h"

namespace bk::BK_ISA {

// Draws tiles begin...end-1 of the panel at `row`, and meanwhile fetches the scores at `next_read`.
// The uniforms have 23 random bits and are never 0 or 1. Element (s, m, i, j) takes word i % 4 of
// the counter (j, i / 4, m, s).
template <class Layout>
BK_INLINE void draw_uniforms(const SinkhornProblem& p, const Layout& layout, int64_t row,
                             int64_t begin, int64_t end, int64_t next_read, Vec* tile) {
  constexpr int kGroups = Layout::kRows / 4;
  const uint32_t key0 = p.key[0], key1 = p.key[1];
  const UVec matrices = layout.matrices(), samples = layout.samples();
  for (int64_t c = begin; c < end; ++c, tile += Layout::kRows) {
    layout.prefetch(p.scores, next_read, c);
    UVec words[kGroups][4];
    BK_UNROLL for (int group = 0; group < kGroups; ++group) {
      words[group][0] = layout.columns(c);
      words[group][1] = UVec{} + static_cast<uint32_t>(row / 4 + group);
      words[group][2] = matrices;
      words[group][3] = samples;
    }
    philox(words, key0, key1);
    BK_UNROLL for (int r = 0; r < Layout::kRows; ++r)
      tile[r] = bit_cast<Vec>(words[r / 4][r % 4] >> 9 | 0x3f800000u) - (1.f - 0x1p-24f);
  }
}

// Reads the panel of scores at `row`, adds its noise, and pads it with -inf.
template <class Layout>
BK_INLINE void read_noisy(const SinkhornProblem& p, const Layout& layout, int64_t row, Vec* tiles) {
  constexpr int kRows = Layout::kRows;
  constexpr float kLn2 = 0.693147181f, kLnLn2 = -0.366512921f;
  const int64_t vectors = layout.vectors();
  const float scale = p.noise_scale;
  if (scale == 0) {
    for (int64_t c = 0; c < vectors; ++c) layout.read(p.scores, row, c, -kInf, tiles + c * kRows);
    return;
  }
  draw_uniforms(p, layout, row, 0, vectors, row, tiles);
  for (int twice = 0; twice < 2; ++twice)
    for (Vec* x = tiles; x < tiles + vectors * kRows; x += 4) negative_log2<4>(x);
  for (int64_t c = 0; c < vectors; ++c, tiles += kRows) {
    Vec scores[kRows];
    layout.read(p.scores, row, c, -kInf, scores);
    BK_UNROLL for (int r = 0; r < kRows; ++r)
      tiles[r] = scores[r] + scale * (tiles[r] * kLn2 - kLnLn2);
  }
}

}  // namespace bk::BK_ISA
