// The direct formula for one query in one pass, where the split would cancel or overflow.
#pragma once

#include "tile.h"

namespace bk::BK_ISA {

class DirectRow {
 public:
  int64_t rows_done = 0;
  Buffer<float> softmax;  // [key]

  explicit DirectRow(Tile& tile)
      : softmax(round_up(tile.p.n + 1, kLanes)), tile_(tile), head_(tile.head) {}

  // Fills `softmax` for query i in pass m. With nothing to attend to, returns false.
  BK_NOINLINE bool compute(int64_t m, int i) {
    // Beside a total this large, all that underflowed among the tile's weights is negligible.
    constexpr float kLeastTotal = 0x1p-50f;
    ++rows_done;
    query_ = i;
    end_ = round_up(tile_.limit + 1, kLanes);
    const int32_t* near = head_.near(m, tile_.tokens[i]);
    from_weights_ = tile_.weights_suffice(i);
    if (from_weights_) reweigh(near);
    from_weights_ = from_weights_ && total_ >= kLeastTotal;
    if (!from_weights_) exponentiate(near);
    if (total_ == 0) return false;
    scale_row(softmax, 1 / total_, softmax, end_);
    return true;
  }

  // A key's weight in the last row computed, were it without its bias. At most exp(log_cap).
  float unbiased(int64_t key) const {
    const int64_t at = key * kTile + query_;
    const float weight = from_weights_ ? tile_.weights[at] : std::exp(tile_.scores[at] - shift_);
    return std::min(weight / total_, cap_);
  }

  void attend(int64_t m, int i, float* out) {
    if (!compute(m, i)) return fill(out, head_.width);
    if (head_.p.dropout_threshold)
      for (int64_t j = 0; j < tile_.limit; ++j) softmax[j] *= tile_.dropout_factor(j, i);
    gemm(1, head_.width, tile_.limit, {softmax, 0, 1}, head_.values, out);
  }

 private:
  void read_column(const float* matrix, float masked) {
    for (int64_t j = 0; j < tile_.limit; ++j) softmax[j] = matrix[j * kTile + query_];
    std::fill(softmax + tile_.limit, softmax + end_, masked);
  }

  void reweigh(const int32_t* near) {
    read_column(tile_.weights, 0);
    for (int64_t r = 0; r < head_.band; ++r)
      if (near[r] < tile_.limit) softmax[near[r]] *= head_.factor[r];
    Vec sums{};
    for (int64_t j = 0; j < end_; j += kLanes) sums += load(softmax + j);
    total_ = reduce_sum(sums);
  }

  void exponentiate(const int32_t* near) {
    tile_.find_scores();
    read_column(tile_.scores, -kInf);
    for (int64_t r = 0; r < head_.band; ++r)
      if (near[r] < tile_.limit) softmax[near[r]] += head_.bias[r];

    Vec tops = splat(-kInf), sums{};
    for (int64_t j = 0; j < end_; j += kLanes) tops = max(load(softmax + j), tops);
    const float top = reduce_max(tops);
    shift_ = top == -kInf ? 0 : top;
    for (int64_t j = 0; j < end_; j += kLanes) {
      store(softmax + j, exp(load(softmax + j) - shift_));
      sums += load(softmax + j);
    }
    total_ = reduce_sum(sums);
  }

  Tile& tile_;
  const Head& head_;
  const float cap_ = std::exp(head_.p.log_cap);
  int query_ = 0;
  int64_t end_ = 0;
  bool from_weights_ = false;  // or else from the scores, less `shift_`
  float shift_ = 0, total_ = 0;
};

}  // namespace bk::BK_ISA
