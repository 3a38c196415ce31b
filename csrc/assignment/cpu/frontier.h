// The columns' distances in blocks, with each block's least, so that finding the nearest column
// does not read them all.
#pragma once

#include "assignment/cpu/costs.h"

namespace bk::BK_ISA {

class Frontier {
 public:
  explicit Frontier(int64_t most_width)
      : blocks_(ceil_div(most_width, kBlock)), distance_(blocks_ * kBlock),
        least_(round_up(blocks_, kBlock)), free_(blocks_) {}

  void free_all(int64_t width) {
    width_ = width;
    blocks_ = ceil_div(width, kBlock);
    std::fill(distance_ + width, distance_ + blocks_ * kBlock, kDoubleInf);
    std::fill(least_ + blocks_, least_ + round_up(blocks_, kBlock), kDoubleInf);
    std::fill_n(+free_, blocks_, ~0u);
  }
  void free_unmatched(const int32_t* row_of, int64_t width) {
    free_all(width);
    for (int64_t b = 0; b < blocks_; ++b) {
      uint32_t bits = 0;
      for (int k = 0, end = std::min<int64_t>(kBlock, width - b * kBlock); k < end; ++k)
        bits |= uint32_t{row_of[b * kBlock + k] < 0} << k;
      free_[b] = bits;
    }
  }

  void take(uint32_t j) { free_[j / kBlock] &= ~(1u << j % kBlock); }

  // For a search that starts with `offer`, and not with a scan.
  BK_INLINE void clear() {
    for (int64_t b = 0; b < blocks_; ++b) {
      least_[b] = kDoubleInf;
      std::fill_n(distance_ + b * kBlock, kBlock, kDoubleInf);
    }
  }

  // Shortens all the distances by paths through a row. The first scan replaces them.
  template <bool First, class T>
  BK_INLINE void scan(const T* costs, const double* price, double offset) {
    double *distance = distance_, *least = least_;
    int64_t j = 0;
    for (const int64_t whole = width_ - kBlock; j <= whole; j += kBlock)
      *least++ = shorten<First>(costs + j, price + j, offset, distance + j, 0, kBlock)[0];
    if (j < width_) *least = shorten<First>(costs, price, offset, distance, j, width_)[0];
  }

  BK_INLINE void offer(uint32_t j, double through) {
    const double old = distance_[j], least = least_[j / kBlock];
    const double now = through < old ? through : old;
    distance_[j] = now;
    least_[j / kBlock] = now < least ? now : least;
  }

  BK_INLINE void settle(uint32_t j) {
    distance_[j] = kSettled;
    least_[j / kBlock] = spread_min(least_of(distance_ + j / kBlock * kBlock))[0];
  }

  BK_INLINE DVec least_distance() const {
    DVec least = least_of(least_);
    for (int64_t b = kBlock; b < blocks_; b += kBlock) least = min(least_of(least_ + b), least);
    return spread_min(least);
  }

  BK_INLINE Nearest nearest(DVec least) const {
    return {least[0], least[0] < kDoubleInf ? column_at(least) : -1};
  }

 private:
  static constexpr int kBlock = 32;  // a bit for each in a word

  // The column to settle, of those at this finite distance.
  BK_INLINE int32_t column_at(DVec distance) const {
    int32_t best = -1;
    for (int64_t group = (blocks_ - 1) / kBlock * kBlock; group >= 0; group -= kBlock)
      for (uint32_t blocks = equal_in(least_ + group, distance); blocks;) {
        const int64_t b = group + highest(blocks);
        blocks ^= 1u << highest(blocks);
        const uint32_t tied = equal_in(distance_ + b * kBlock, distance);
        if (tied & free_[b]) return b * kBlock + highest(tied & free_[b]);
        best = std::max<int32_t>(best, b * kBlock + highest(tied));
      }
    return best;
  }

  static BK_INLINE int highest(uint32_t bits) { return 31 - __builtin_clz(bits); }

  static BK_INLINE DVec least_of(const double* block) {
    DVec least[2] = {splat_double(kDoubleInf), splat_double(kDoubleInf)};
    BK_UNROLL for (int k = 0; k < kBlock / kDoubleLanes; ++k)
      least[k % 2] = min(load_doubles(block + k * kDoubleLanes), least[k % 2]);
    return min(least[0], least[1]);
  }

  static BK_INLINE uint32_t equal_in(const double* block, DVec x) {
    uint32_t bits = 0;
    BK_UNROLL for (int k = 0; k < kBlock; k += kDoubleLanes)
      bits |= equal_lanes(load_doubles(block + k), x) << k;
    return bits;
  }

  int64_t width_ = 0, blocks_;
  Buffer<double> distance_, least_;
  Buffer<uint32_t> free_;
};

}  // namespace bk::BK_ISA
