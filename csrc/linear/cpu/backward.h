// The gradient of a chunk of rows' products is made in scratch, and feeds both matrix products.
//
// The rows are cut into slabs, whose number does not depend on the threads. Each slab sums the
// parameters' gradients by itself, and the slabs are added in order.
#pragma once

#include "dropout.h"
#include "product.h"
#include "rows.h"

namespace bk::BK_ISA {

constexpr int64_t kChunkRows = 12 * kBlockRows;

// One slab's sums: the weight's in whole tiles, then three vectors.
struct SlabLayout {
  SlabLayout(const Problem& p, bool with_weight)
      : stride(round_up(p.in, kStrip)),
        bias(with_weight ? round_up(p.out, kTileRows) * stride : 0),
        norm_weight(bias + p.out),
        norm_bias(norm_weight + p.out),
        size(round_up(norm_bias + p.out, kLine)) {}

  const int64_t stride, bias, norm_weight, norm_bias, size;
};

// Takes `upstream` back through the normalisation of `sum`, and adds to that one's gradients.
inline void unnormalise_row(const Problem& p, const float* sum, const float* upstream, float* to,
                            float* grad_weight, float* grad_bias) {
  const Moments m = moments(sum, p.out, p.eps);
  const float* weight = p.norm_weight;
  Vec along_ones{}, along_unit{};
  sweep(p.out, [&](Piece c) BK_SWEEP {
    const Vec unit = (c.of(sum) - m.mean) * m.inverse_std, g = c.of(upstream);
    c.add(grad_weight, g * unit);
    c.add(grad_bias, g);
    along_ones += g * c.of(weight);
    along_unit += c.trimmed(g * c.of(weight) * unit);
  });
  const float shift = reduce_sum(along_ones) / p.out, slope = reduce_sum(along_unit) / p.out;
  sweep(p.out, [&](Piece c) BK_SWEEP {
    const Vec unit = (c.of(sum) - m.mean) * m.inverse_std;
    c.put(to, (c.of(upstream) * c.of(weight) - shift - slope * unit) * m.inverse_std);
  });
}

class Backward {
 public:
  Backward(const Problem& p, const float* saved, const float* upstream, const Gradients& grads,
           const Packed& weight)
      : p_(p),
        saved_(saved),
        upstream_(upstream),
        grads_(grads),
        weight_(weight),
        layout_(p, grads.weight),
        stride_(scratch_stride(p.out)),
        grad_product_(scratch(kChunkRows * stride_)),
        input_rows_(scratch(kBlockRows * scratch_stride(p.in))),
        input_(kChunkRows, p.in) {}

  void slab(const int64_t* rows, int64_t count, float* sums) {
    std::fill(sums + layout_.bias, sums + layout_.size, 0.f);
    const int64_t chunk = round_up(ceil_div(count, ceil_div(count, kChunkRows)), kTileRows);
    for (int64_t first = 0; first < count; first += chunk) {
      const int64_t size = std::min(chunk, count - first);
      for (int64_t r = 0; r < size; r += kBlockRows) {
        const int64_t at = first + r, block = std::min(kBlockRows, size - r);
        float* grad_product = grad_product_ + r * stride_;
        for (int64_t i = 0; i < block; ++i)
          to_product(rows[at + i], grad_product + i * stride_, sums);
        if (grads_.input)
          to_input(rows + at, block, std::min(kBlockRows, count - at - block), grad_product);
      }
      if (grads_.weight) to_weight(rows + first, size, sums, first > 0);
    }
  }

 private:
  void to_product(int64_t row, float* to, float* sums) const {
    const int64_t at = row * p_.out;
    const float* upstream = upstream_ + at;
    if (p_.relu) {  // what dropout took away is zero in the result too
      const float *result = saved_ + at, scale = p_.dropout.scale;
      sweep(p_.out, [&](Piece c) BK_SWEEP {
        c.put(to, c.of(result) <= 0 ? Vec{} : c.of(upstream) * scale);
      });
    } else {
      if (p_.norm_weight)
        unnormalise_row(p_, saved_ + at, upstream, to, sums + layout_.norm_weight,
                        sums + layout_.norm_bias);
      else std::copy_n(upstream, p_.out, to);
      if (grads_.residual) std::copy_n(to, p_.out, grads_.residual + at);
      if (p_.dropout) drop_product(p_, row, to);
    }
    float* grad_bias = sums + layout_.bias;
    sweep(p_.out, [&](Piece c) BK_SWEEP { c.add(grad_bias, c.of(to)); });
  }

  // `rows` lists this block's `count` rows, and then the `next` ones.
  void to_input(const int64_t* rows, int64_t count, int64_t next, const float* grad_product) {
    Lookahead ahead;
    for (const float* array : std::array<const float*, 2>{grads_.input, p_.input})
      for (int64_t r = 0; r < count; ++r) ahead.add(array + rows[r] * p_.in, p_.in);
    for (const float* array : std::array<const float*, 3>{upstream_, saved_, grads_.residual})
      for (int64_t r = count; array && r < count + next; ++r)
        ahead.add(array + rows[r] * p_.out, p_.out);
    const auto row = [&](int64_t r) { return grad_product + r * stride_; };
    const int64_t stride = scratch_stride(p_.in);
    multiply(count, row, 1, weight_, input_rows_, stride, false, ahead);
    for (int64_t r = 0; r < count; ++r) {
      if (p_.input_dropout) drop_input(p_, rows[r], input_rows_ + r * stride);
      std::copy_n(input_rows_ + r * stride, p_.in, grads_.input + rows[r] * p_.in);
    }
  }

  void to_weight(const int64_t* rows, int64_t count, float* sums, bool add) {
    input_.set_rows(count, [&](int64_t t) { return dropped_input(p_, rows[t], input_rows_); });
    for (int64_t first = 0; first < p_.out; first += kBlockRows) {
      const int64_t block = std::min(kBlockRows, p_.out - first), after = first + block;
      Lookahead ahead;
      if (after < p_.out)
        ahead.add(sums + after * layout_.stride,
                  std::min(kBlockRows, p_.out - after) * layout_.stride);
      const auto column = [&](int64_t c) { return grad_product_ + first + c; };
      multiply(block, column, stride_, input_, sums + first * layout_.stride, layout_.stride, add,
               ahead);
    }
  }

  const Problem& p_;
  const float *saved_, *upstream_;
  const Gradients& grads_;
  const Packed& weight_;
  const SlabLayout layout_;
  const int64_t stride_;
  Buffer<float> grad_product_, input_rows_;
  Packed input_;
};

inline void backward(const Problem& p, const float* saved, const float* upstream,
                     const Gradients& grads, int threads) {
  const Rows rows(p);
  rows.clear_masked(grads.input, p.in, threads);
  rows.clear_masked(grads.residual, p.out, threads);
  Packed weight(p.out, p.in);
  if (grads.input) weight.set_rows(p.out, [&](int64_t t) { return p.weight + t * p.in; });

  // More slabs feed more threads, and each costs a weight's worth of memory.
  const int64_t live = rows.live.size();
  const int64_t slabs = std::min(ceil_div(live, kChunkRows), std::max<int64_t>(16, live / 1024));
  const SlabLayout layout(p, grads.weight);
  const Buffer<float> sums(slabs * layout.size);
  std::vector<Backward> workers;
  for (int thread = 0; thread < team_size(threads, slabs); ++thread)
    workers.emplace_back(p, saved, upstream, grads, weight);
  parallel_for(slabs, threads, [&](int64_t slab, int thread) {
    const int64_t first = live * slab / slabs, end = live * (slab + 1) / slabs;
    workers[thread].slab(&rows.live[first], end - first, sums + slab * layout.size);
  });

  const auto add_slabs = [&](int64_t offset, int64_t width, float* to) {
    if (!to) return;
    std::fill_n(to, width, 0.f);
    for (int64_t slab = 0; slab < slabs; ++slab) {
      const float* from = sums + slab * layout.size + offset;
      sweep(width, [&](Piece c) BK_SWEEP { c.add(to, c.of(from)); });
    }
  };
  add_slabs(layout.bias, p.out, grads.bias);
  add_slabs(layout.norm_weight, p.out, grads.norm_weight);
  add_slabs(layout.norm_bias, p.out, grads.norm_bias);
  parallel_for(grads.weight ? ceil_div(p.out, kBlockRows) : 0, threads, [&](int64_t task, int) {
    for (int64_t c = task * kBlockRows; c < std::min(p.out, (task + 1) * kBlockRows); ++c)
      add_slabs(c * layout.stride, p.in, grads.weight + c * p.in);
  });
}

}  // namespace bk::BK_ISA
