// Dropout of a tile's weights.
#pragma once

#include "common/philox.h"
#include "head.h"

namespace bk::BK_ISA {

// Philox4x32-10 at the counters (token, group, h, b). Even and odd lanes stay apart, in the low
// halves of 64-bit lanes, so that the rounds need no shuffles.
BK_INLINE void draw(UVec tokens, uint32_t group, const Head& head, std::array<uint32_t, 2> key,
                    UVec (&words)[4]) {
  const auto wide = [](uint32_t x) { return bit_cast<WideVec>(UVec{} + x); };
  const WideVec pairs = bit_cast<WideVec>(tokens), h = wide(head.h), b = wide(head.b);
  WideVec sets[2][4] = {{pairs, wide(group), h, b}, {pairs >> 32, wide(group), h, b}};
  BK_UNROLL for (int round = 0; round < 10; ++round) {
    BK_UNROLL for (WideVec* c : sets) {
      const WideVec first = multiply_low(c[0], 0xD2511F53u);
      const WideVec third = multiply_low(c[2], 0xCD9E8D57u);
      c[0] = third >> 32 ^ (c[1] ^ wide(key[0]));
      c[1] = third;
      c[2] = first >> 32 ^ (c[3] ^ wide(key[1]));
      c[3] = first;
    }
    key[0] += 0x9E3779B9u;
    key[1] += 0xBB67AE85u;
  }
  BK_UNROLL for (int w = 0; w < 4; ++w)
    words[w] = bit_cast<UVec>(
        shuffle<LowGroups<1>>(bit_cast<Vec>(sets[0][w]), bit_cast<Vec>(sets[1][w])));
}

// Tokens (i, j) take half-word j % 8, low half first, of the counter (i, j / 8, h, b).
// `weights` and `kept` are [key][query]. A dropped weight is -0.
BK_NOINLINE inline void drop(const Head& head, const int32_t* tokens, int64_t keys,
                             const float* weights, float* kept) {
  const auto key = head.p.dropout_key;
  const int32_t threshold = head.p.dropout_threshold, *token_of = head.token_of;
  const Vec scale = splat(head.p.dropout_scale);
  for (int i = 0; i < kTile; i += kLanes) {
    const UVec queries = bit_cast<UVec>(load(tokens + i));
    for (int64_t j = 0; j < keys;) {
      const int32_t group = token_of[j] >> 3;
      UVec words[4];
      draw(queries, group, head, key, words);
      const auto apply = [&](UVec word, int half) {
        const IVec bits = bit_cast<IVec>(half % 2 ? word >> 16 : word & 0xffffu);
        const int64_t at = j++ * kTile + i;
        store(kept + at, bits < threshold ? splat(-0.f) : load(weights + at) * scale);
      };
      if (j + 8 <= keys && token_of[j + 7] >> 3 == group) {
        BK_UNROLL for (int half = 0; half < 8; ++half) apply(words[half / 2], half);
        continue;
      }
      BK_UNROLL for (int half = 0; half < 8; ++half)
        if (j < keys && token_of[j] == 8 * group + half) apply(words[half / 2], half);
    }
  }
}

}  // namespace bk::BK_ISA
