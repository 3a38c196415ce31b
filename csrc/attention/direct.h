// The direct formula for one query in one pass, where the split would cancel or overflow.
#pragma once

#include "tile.h"

namespace bk::BK_ISA {

struct DirectRow {
  const Tile& tile;
  const Head& head;
  int64_t rows_done = 0;
  Buffer<float> softmax;  // [key]
  float log_total = 0;    // of the scores with their bias

  explicit DirectRow(const Tile& owner)
      : tile(owner), head(owner.head), softmax(round_up(head.p.n + 1, kLanes)) {}

  // Fills `softmax` for query i in pass m. With nothing to attend to, returns false.
  bool compute(int64_t m, int i) {
    ++rows_done;
    const int64_t limit = tile.limit, end = round_up(limit + 1, kLanes);
    for (int64_t j = 0; j < limit; ++j) softmax[j] = tile.scores[j * kTile + i];
    std::fill(softmax + limit, softmax + end, -kInf);
    const int32_t* near = head.near(m, tile.tokens[i]);
    for (int64_t r = 0; r < head.band; ++r)
      if (near[r] < limit) softmax[near[r]] += head.bias[r];

    Vec tops = splat(-kInf), sums{};
    for (int64_t j = 0; j < end; j += kLanes) tops = max(load(softmax + j), tops);
    const float top = reduce_max(tops), shift = top == -kInf ? 0 : top;
    for (int64_t j = 0; j < end; j += kLanes) {
      store(softmax + j, exp(load(softmax + j) - shift));
      sums += load(softmax + j);
    }
    const float total = reduce_sum(sums);
    if (total == 0) return false;
    scale_row(softmax, 1 / total, softmax, end);
    log_total = shift + std::log(total);
    return true;
  }

  void attend(int64_t m, int i, float* out) {
    if (!compute(m, i)) return fill(out, head.width);
    if (head.p.dropout_threshold)
      for (int64_t j = 0; j < tile.limit; ++j) softmax[j] *= tile.dropout_factor(j, i);
    gemm(1, head.width, tile.limit, {softmax, 0, 1}, head.values, out);
  }
};

}  // namespace bk::BK_ISA
