// Rows that are needed soon. Fetched all at once they would stall the core, so the products fetch a
// few after each of their blocks. A layer's heads are interleaved, and the hardware does not
// foresee rows so far apart.
#pragma once

#include "gemm.h"

namespace bk::BK_ISA {

class Lookahead {
 public:
  explicit Lookahead(const Problem& p) : p_(p) {}

  void clear() { size_ = next_ = 0; }

  // The rows of `count` tokens from `first` on, in head `index` of the B * H. The view's last four
  // axes are (B, H, n, d), from `axis` on.
  void add(const View& view, int axis, int64_t index, int64_t first, int64_t count) {
    if (!view || index < 0 || first >= p_.n) return;
    const int64_t bytes = view.dtype == Dtype::f32 ? 4 : 2, *stride = view.stride + axis;
    const int64_t at = index / p_.heads * stride[0] + index % p_.heads * stride[1];
    runs_[size_++] = {view.as<char>() + (at + first * stride[2]) * bytes, stride[2] * bytes,
                      p_.d * bytes, std::min(count, p_.n - first)};
  }

  BK_INLINE void fetch() {
    if (next_ == size_) return;
    Run& run = runs_[next_];
    const char* second = run.row + (run.count > 1 ? run.step : 0);
    for (int64_t at = 0; at < run.bytes; at += 64) {
      __builtin_prefetch(run.row + at, 0, 2);
      __builtin_prefetch(second + at, 0, 2);
    }
    if ((run.count -= 2) > 0) run.row += 2 * run.step;
    else ++next_;
  }

  // Whether a head's inputs fit in the second cache beside those of the head before it.
  bool holds_a_head() const { return p_.n * p_.d <= 1 << 14; }

 private:
  struct Run {
    const char* row;
    int64_t step, bytes, count;
  };

  const Problem& p_;
  Run runs_[10];
  int size_ = 0, next_ = 0;
};

// Finishes a block of a product, and then fetches.
template <class Finish>
struct Fetching {
  Finish finish;
  Lookahead* ahead;

  template <int Rows, int Vectors>
  BK_INLINE void operator()(Vec (&x)[Rows][Vectors], int64_t row, int64_t col) const {
    finish(x, row, col);
    ahead->fetch();
  }
};

}  // namespace bk::BK_ISA
