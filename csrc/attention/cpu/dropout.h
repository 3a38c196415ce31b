// Dropout of a tile's weights. The product of the query's word and the key's decides each.
#pragma once

#include "head.h"

namespace bk::BK_ISA {

// `weights` and `kept` are [key][query]. A dropped weight is -0.
BK_NOINLINE inline void drop(const Head& head, const int32_t* tokens, int64_t keys,
                             const float* weights, float* kept) {
  const int32_t threshold = head.p.dropout_threshold - 32768;
  const Vec scale = splat(head.p.dropout_scale);
  for (int i = 0; i < kTile; i += kLanes) {
    const UVec queries = head.dropout_words(bit_cast<UVec>(load(tokens + i)), 0);
    for (int64_t j = 0; j < keys; ++j) {
      const IVec bits = bit_cast<IVec>(queries * static_cast<uint32_t>(head.key_words[j])) >> 16;
      const int64_t at = j * kTile + i;
      store(kept + at, bits < threshold ? splat(-0.f) : load(weights + at) * scale);
    }
  }
}

}  // namespace bk::BK_ISA
