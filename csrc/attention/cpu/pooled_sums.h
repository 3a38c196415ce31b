// What a layer wants of the moments, so that the variance is never written out.
#pragma once

#include "common/sweep.h"
#include "tile.h"

namespace bk::BK_ISA {

// Three contiguous arrays, end to end: the mean's and the variance's sums over runs of queries,
// both (B, runs, H, d), and the variance's sums over channels, (B, n, H).
class PooledSums {
 public:
  PooledSums(const Tile& tile, float* sums)
      : tile_(tile), head_(tile.head), p_(tile.p), runs_(ceil_div(p_.n, kPooledTokens)),
        size_(p_.batch * runs_ * p_.heads * p_.d), sums_(sums) {}

  explicit operator bool() const { return sums_; }

  // The tile starts at query `start`. Row i of `mean` is yet to be multiplied by scales[i].
  BK_NOINLINE void write(int64_t start, const float* mean, const float* scales,
                         const float* variance) const {
    const int64_t width = head_.width;
    for (int first = 0; first < tile_.size; first += kPooledTokens) {
      const int end = std::min<int>(tile_.size, first + kPooledTokens);
      float* out = of_run((start + first) / kPooledTokens);
      sweep(p_.d, [&](Piece c) BK_SWEEP {
        Vec means{}, variances{};
        for (int i = first; i < end; ++i) {
          means += scales[i] * load(mean + i * width + c.at);
          variances += load(variance + i * width + c.at);
        }
        c.put(out, means);
        c.put(out + size_, variances);
      });
    }
    for (int i = 0; i < tile_.size; ++i) {
      Vec sum{};
      for (int64_t c = 0; c < width; c += kLanes) sum += load(variance + i * width + c);
      of_token(tile_.tokens[i]) = reduce_sum(sum);
    }
  }

  // Of the runs that `count` queries leave empty.
  void write_zeros(int64_t count) const {
    for (int64_t run = ceil_div(count, kPooledTokens); run < runs_; ++run)
      for (float* out : {of_run(run), of_run(run) + size_}) std::fill_n(out, p_.d, 0.f);
  }

  float& of_token(int64_t token) const {
    return sums_[2 * size_ + (head_.b * p_.n + token) * p_.heads + head_.h];
  }

 private:
  float* of_run(int64_t run) const {
    return sums_ + ((head_.b * runs_ + run) * p_.heads + head_.h) * p_.d;
  }

  const Tile& tile_;
  const Head& head_;
  const Problem& p_;
  const int64_t runs_, size_;
  float* const sums_;
};

}  // namespace bk::BK_ISA
