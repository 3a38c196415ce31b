// Takes a row's gradient back through the steps of steps.h. Every backward kernel shares these.
#pragma once

#include "steps.h"

namespace bk::BK_ISA {

// Sums over rows of the gradients of the bias and the norms. The rows are cut into parts that do
// not depend on the threads, and the parts are added in order.
class VectorSums {
 public:
  struct Part {
    float *bias, *norm_weight, *norm_bias, *input_norm_weight, *input_norm_bias;
  };

  VectorSums(const Problem& p, int64_t parts)
      : p_(p),
        parts_(parts),
        out_(round_up(p.out, kLine)),
        last_(p.norm ? out_ : 0),
        first_(p.input_norm ? round_up(p.in, kLine) : 0),
        size_(out_ + 2 * last_ + 2 * first_),
        data_(scratch(parts * size_)) {}

  Part part(int64_t index) const {
    float *bias = data_ + index * size_, *last = bias + out_, *first = last + 2 * last_;
    return {bias, last, last + last_, first, first + first_};
  }

  void total_after(const Gradients& grads) const {
    total(&Part::bias, p_.out, grads.bias);
    total(&Part::norm_weight, p_.out, grads.norm_weight, last_);
    total(&Part::norm_bias, p_.out, grads.norm_bias, last_);
  }

  void total_before(const Gradients& grads) const {
    total(&Part::input_norm_weight, p_.in, grads.input_norm_weight, first_);
    total(&Part::input_norm_bias, p_.in, grads.input_norm_bias, first_);
  }

 private:
  void total(float* Part::*which, int64_t width, float* to, bool is_summed = true) const {
    if (!to) return;
    std::fill_n(to, width, 0.f);
    for (int64_t index = 0; is_summed && index < parts_; ++index) {
      const float* from = part(index).*which;
      sweep(width, [&](Piece c) BK_SWEEP { c.add(to, c.of(from)); });
    }
  }

  const Problem& p_;
  const int64_t parts_, out_, last_, first_, size_;
  Buffer<float> data_;
};

// From the result's gradient to the product's, in the scratch row `to`, and to the residual's.
// `spare` is another scratch row, which only 16 bits need.
inline void to_product(const Problem& p, int64_t row, const Upstream& upstream, float* to,
                       const Gradients& grads, VectorSums::Part sums, float* spare = nullptr) {
  const float* grad = read_row(upstream.grad, row, p.out, to);
  const bool reads_saved = p.relu || p.gelu || p.norm;
  const float* saved = reads_saved ? read_row(upstream.saved, row, p.out, spare) : nullptr;
  if (p.relu) {  // what dropout took away is zero in the result too
    const float scale = p.dropout.scale;
    return sweep(p.out, [&](Piece c) BK_SWEEP {
      const Vec x = c.of(saved) <= 0 ? Vec{} : c.of(grad) * scale;
      c.put(to, x);
      c.add(sums.bias, x);
    });
  }
  if (p.gelu)
    sweep(p.out, [&](Piece c) BK_SWEEP { c.put(to, c.of(grad) * gelu_slope(c.of(saved))); });
  else if (p.norm)
    unnormalise(p.norm.weight, saved, p.out, p.eps, grad, to, sums.norm_weight, sums.norm_bias);
  else if (grad != to) copy_row(grad, 1, to, 1, p.out);
  if (grads.residual) write_row(grads.residual, row, p.out, to);
  if (p.dropout) drop_product(p, row, to);
  sweep(p.out, [&](Piece c) BK_SWEEP { c.add(sums.bias, c.of(to)); });
}

// From the gradient of `factor_row`, in a scratch row that is spoiled, to the input's.
inline void to_input(const Problem& p, int64_t row, float* grad, const Gradients& grads,
                     VectorSums::Part sums, float* spare = nullptr) {
  if (p.input_dropout) drop_input(p, row, grad);
  if (p.input_norm)
    unnormalise(p.input_norm.weight, read_row(p.input, row, p.in, spare), p.in, p.eps, grad, grad,
                sums.input_norm_weight, sums.input_norm_bias);
  if (grads.input) write_row(grads.input, row, p.in, grad);
}

}  // namespace bk::BK_ISA
