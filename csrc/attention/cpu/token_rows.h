// One head's rows in a tensor of any dtype and strides, to and from rows of whole fp32 vectors.
#pragma once

#include "common/convert.h"
#include "rows.h"

namespace bk::BK_ISA {

class TokenRows {
 public:
  // Token 0's row is at `offset`. The tokens are the view's `axis`, and the d numbers the next.
  TokenRows(const View& view, int64_t offset, int axis, int64_t d)
      : view_(view), offset_(offset), step_(view.stride[axis]), inner_(view.stride[axis + 1]),
        d_(d), width_(round_up(d, kLanes)),
        plain_(view.dtype == Dtype::f32 && inner_ == 1 && width_ == d) {}

  BK_INLINE void read(int64_t token, float* row, float scale = 1) const {
    if (plain_) scale_row(row, scale, view_.as<float>() + at(token), width_);
    else convert_from(token, row, scale);
  }

  BK_INLINE void read(const int32_t* tokens, int count, float* rows, float scale = 1) const {
    for (int i = 0; i < count; ++i) read(tokens[i], rows + i * width_, scale);
  }

  // It may leave the row scaled.
  BK_INLINE void write(int64_t token, float* row, float scale = 1) const {
    if (plain_) scale_row(view_.as<float>() + at(token), scale, row, width_);
    else convert_to(token, row, scale);
  }

  // Inlined, since GCC drops a call that only prefetches.
  BK_INLINE void prefetch(int64_t token) const {
    const int64_t bytes = view_.dtype == Dtype::f32 ? 4 : 2;
    const char* row = view_.as<char>() + at(token) * bytes;
    for (int64_t byte = 0; byte < d_ * bytes; byte += 64) __builtin_prefetch(row + byte);
  }

 private:
  int64_t at(int64_t token) const { return offset_ + token * step_; }

  BK_NOINLINE void convert_from(int64_t token, float* row, float scale) const {
    if (width_ > d_) store(row + width_ - kLanes, Vec{});
    load_row(view_, at(token), inner_, d_, row);
    if (scale != 1) scale_row(row, scale, row, width_);
  }

  BK_NOINLINE void convert_to(int64_t token, float* row, float scale) const {
    if (scale != 1) scale_row(row, scale, row, width_);
    store_row(view_, at(token), inner_, d_, row);
  }

  const View& view_;
  const int64_t offset_, step_, inner_, d_, width_;
  const bool plain_;
};

}  // namespace bk::BK_ISA
