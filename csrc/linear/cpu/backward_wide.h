// A wide weight's gradient is too large to keep for each slab of rows, so threads share out its
// rows instead. The live rows are taken a stretch at a time: first the steps make both products'
// factors, and then each task is one panel of either product.
#pragma once

#include "pages.h"
#include "panel.h"
#include "steps_backward.h"

namespace bk::BK_ISA {

class WideBackward {
 public:
  WideBackward(const Problem& p, const std::vector<int64_t>& live, const Packed& weight,
               const Upstream& upstream, const Gradients& grads, int threads)
      : p_(p),
        live_(live),
        weight_(weight),
        upstream_(upstream),
        grads_(grads),
        threads_(threads),
        stretch_(std::min<int64_t>(live.size(), round_up(threads * kPanelRows, kUnit))),
        stride_(scratch_stride(p.out)),
        grad_product_(stretch_ * stride_),
        factor_(grads.weight ? stretch_ : 0, p.in),
        room_(threads, grads.reach_input() ? kPanelRows : 1, p.in),
        panels_(threads),
        sums_(p, ceil_div(live.size(), kPanelRows)) {
    prefer_huge_pages(grad_product_, stretch_ * stride_);
    if (grads.weight) prefer_huge_pages(factor_.strip(0, 0, 0), stretch_ * p.in);
  }

  void run() {
    const int64_t total = live_.size();
    if (grads_.weight && !total) std::fill_n(grads_.weight, p_.out * p_.in, 0.f);
    for (int64_t first = 0; first < total; first += stretch_) {
      const int64_t count = std::min(stretch_, total - first), panels = ceil_div(count, kPanelRows);
      factor_.depth = count;
      parallel_for(panels, threads_, [&](int64_t task, int thread) {
        set_factors(first, task * kPanelRows, thread);
      });
      const int64_t of_input = grads_.reach_input() ? panels : 0;
      const int64_t of_weight = grads_.weight ? ceil_div(p_.out, kPanelRows) : 0;
      parallel_for(of_input + of_weight, threads_, [&](int64_t task, int thread) {
        if (task < of_input) to_inputs(first, task * kPanelRows, thread);
        else to_weight((task - of_input) * kPanelRows, first > 0, thread);
      });
    }
    sums_.total_after(grads_);
    sums_.total_before(grads_);
  }

 private:
  // A stretch is whole panels and whole runs of kDepth terms, so its length changes no sum.
  static constexpr int64_t kUnit = std::lcm(kPanelRows, kDepth);

  // Here and below, the stretch starts at live row `first`, and the panel `at` rows into it.
  void set_factors(int64_t first, int64_t at, int thread) const {
    const VectorSums::Part sums = sums_.part((first + at) / kPanelRows);
    for (int64_t t = at; t < std::min(factor_.depth, at + kPanelRows); ++t) {
      float* to = grad_product_ + t * stride_;
      std::fill(to + p_.out, to + stride_, 0.f);  // which dropout and the panels read
      to_product(p_, live_[first + t], upstream_, to, grads_, sums);
      if (grads_.weight) factor_.set_row(t, factor_row(p_, live_[first + t], room_.of(thread)));
    }
  }

  void to_inputs(int64_t first, int64_t at, int thread) {
    const int64_t count = std::min(kPanelRows, factor_.depth - at), *rows = &live_[first + at];
    const auto row = [&](int64_t r) { return grad_product_ + (at + r) * stride_; };
    multiply_panel(count, row, panels_[thread], weight_, room_.of(thread), room_.stride);
    const VectorSums::Part sums = sums_.part((first + at) / kPanelRows);
    for (int64_t r = 0; r < count; ++r) to_input(p_, rows[r], room_.of(thread, r), grads_, sums);
  }

  // A panel of the weight's rows, from `row` on.
  void to_weight(int64_t row, bool add, int thread) {
    Panel& panel = panels_[thread];
    for (int64_t start = 0; start < factor_.depth; start += kDepth) {
      panel.set_columns(std::min(kPanelRows, p_.out - row), std::min(kDepth, factor_.depth - start),
                        grad_product_ + start * stride_ + row, stride_);
      panel.multiply(factor_, start, grads_.weight + row * p_.in, p_.in, add || start);
    }
  }

  const Problem& p_;
  const std::vector<int64_t>& live_;
  const Packed& weight_;
  const Upstream& upstream_;
  const Gradients& grads_;
  const int threads_;
  const int64_t stretch_, stride_;
  const Buffer<float> grad_product_;
  Packed factor_;
  const ScratchRows room_;
  std::vector<Panel> panels_;
  const VectorSums sums_;
};

}  // namespace bk::BK_ISA
