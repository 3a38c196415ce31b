// The gradient of the bias's factors, from a window: the transpose of its table lookup.
#pragma once

#include "window.h"

namespace bk::BK_ISA {

class OffsetSums {
 public:
  OffsetSums(const Head& head, const Window& window)
      : window_(window), band_(head.band), pitch_(round_up(band_ + 2 * Head::kMargin, kLanes)),
        sums_(kLanes * pitch_) {
    fill(sums_, kLanes * pitch_);
  }

  // Adds pass m's derivatives for the queries from i on. `slopes` has a vector for each key of the
  // window, `step` apart, and then zeros for the spare key.
  BK_NOINLINE void add(int64_t m, int i, const float* slopes, int64_t step) {
    float* const sums = sums_ + Head::kMargin;
    const int64_t pitch = pitch_;
    window_.for_squares(m, i, step, [=](auto rows, auto offsets) BK_INLINE_LAMBDA {
      Vec square[kLanes];
      load_transposed(square, [=](int l) { return slopes + rows[l]; });
      BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        float* to = sums + lane * pitch + offsets[lane];
        store(to, load(to) + square[lane]);
      }
    });
  }

  // Writes the totals, in whole vectors, and starts afresh.
  void take(float* out) {
    for (int64_t r = 0; r < band_; r += kLanes) {
      Vec total{};
      BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        float* own = sums_ + lane * pitch_ + Head::kMargin + r;
        total += load(own);
        store(own, Vec{});
      }
      store(out + r, total);
    }
  }

 private:
  const Window& window_;
  const int64_t band_, pitch_;
  // [lane][offset]. A row for each lane keeps loads from waiting on stores that they overlap.
  // What lands in the margins is never read.
  Buffer<float> sums_;
};

}  // namespace bk::BK_ISA
