// Dropout of rows. The backward pass draws the same bits again, so no mask is stored.
#pragma once

#include "common/philox.h"

namespace bk::BK_ISA {

// Column c has the 16-bit field c / 16 % 8 of the Philox counter (c / 128 * 16 + c % 16, the row's
// low word, its high word, stream), whatever the lane count. `x` has room for whole groups of 128.
inline void drop(Dropout dropout, std::array<uint32_t, 2> key, uint32_t stream, int64_t row,
                 int64_t width, float* x) {
  constexpr int kSets = 16 / kLanes;
  for (int64_t group = 0; group * 128 < width; ++group, x += 128) {
    UVec words[kSets][4];
    BK_UNROLL for (int set = 0; set < kSets; ++set) {
      words[set][0] = bit_cast<UVec>(iota()) + static_cast<uint32_t>(group * 16 + set * kLanes);
      words[set][1] = UVec{} + static_cast<uint32_t>(row);
      words[set][2] = UVec{} + static_cast<uint32_t>(row >> 32);
      words[set][3] = UVec{} + stream;
    }
    philox(words, key[0], key[1]);
    BK_UNROLL for (int field = 0; field < 8; ++field)
      BK_UNROLL for (int set = 0; set < kSets; ++set) {
        const IVec bits = bit_cast<IVec>(words[set][field / 2] >> (field % 2 * 16) & 0xffff);
        float* at = x + field * 16 + set * kLanes;
        const IVec scaled = bit_cast<IVec>(load(at) * dropout.scale);
        store(at, bit_cast<Vec>(scaled & (bits >= dropout.threshold)));
      }
  }
}

inline void drop_input(const Problem& p, int64_t row, float* x) {
  drop(p.input_dropout, p.dropout_key, 0, row, p.in, x);
}

inline void drop_product(const Problem& p, int64_t row, float* x) {
  drop(p.dropout, p.dropout_key, 1, row, p.out, x);
}

}  // namespace bk::BK_ISA
