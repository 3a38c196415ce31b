// The gradient of a chunk of rows' products is made in scratch, and feeds both matrix products.
//
// The rows are cut into slabs, whose number does not depend on the threads. Each slab sums the
// parameters' gradients by itself, and the slabs are added in order.
#pragma once

#include "steps_backward.h"

namespace bk::BK_ISA {

constexpr int64_t kChunkRows = 12 * kBlockRows;

// One thread's scratch, and the work on one slab.
class SlabWorker {
 public:
  SlabWorker(const Problem& p, const Upstream& upstream, const Gradients& grads,
             const Packed& weight, int64_t most_rows)
      : p_(p),
        upstream_(upstream),
        grads_(grads),
        weight_(weight),
        grad_product_(1, most_rows, p.out),
        room_(1, kBlockRows, p.in),
        factor_(most_rows, p.in) {}

  // `grad_weight` holds whole tiles.
  void run(const int64_t* rows, int64_t count, float* grad_weight, VectorSums::Part sums) {
    const int64_t chunk = round_up(ceil_div(count, ceil_div(count, kChunkRows)), kTileRows);
    for (int64_t first = 0; first < count; first += chunk) {
      const int64_t size = std::min(chunk, count - first);
      for (int64_t r = 0; r < size; r += kBlockRows) {
        const int64_t at = first + r, block = std::min(kBlockRows, size - r);
        for (int64_t i = 0; i < block; ++i)
          to_product(p_, rows[at + i], upstream_, grad_product_.of(0, r + i), grads_, sums);
        if (grads_.reach_input())
          to_inputs(rows + at, block, std::min(kBlockRows, count - at - block), r, sums);
      }
      if (grads_.weight) to_weight(rows + first, size, grad_weight, first > 0);
    }
  }

 private:
  // `rows` lists this block's `count` rows, and then the `next` ones.
  void to_inputs(const int64_t* rows, int64_t count, int64_t next, int64_t in_chunk,
                 VectorSums::Part sums) {
    Lookahead ahead;
    for (const View* array : {&grads_.input, &p_.input})
      for (int64_t r = 0; *array && r < count; ++r)
        ahead.add(array->as<float>() + rows[r] * p_.in, p_.in);
    for (const View* array : {&upstream_.grad, &upstream_.saved, &grads_.residual})
      for (int64_t r = count; *array && r < count + next; ++r)
        ahead.add(array->as<float>() + rows[r] * p_.out, p_.out);
    const auto row = [&](int64_t r) { return grad_product_.of(0, in_chunk + r); };
    multiply(count, row, 1, weight_, room_.of(0), room_.stride, false, ahead);
    for (int64_t r = 0; r < count; ++r) to_input(p_, rows[r], room_.of(0, r), grads_, sums);
  }

  void to_weight(const int64_t* rows, int64_t count, float* to, bool add) {
    factor_.set_rows(count, [&](int64_t t) { return factor_row(p_, rows[t], room_.of(0)); });
    const int64_t stride = factor_.width;
    for (int64_t first = 0; first < p_.out; first += kBlockRows) {
      const int64_t block = std::min(kBlockRows, p_.out - first), after = first + block;
      Lookahead ahead;
      if (after < p_.out)
        ahead.add(to + after * stride, std::min(kBlockRows, p_.out - after) * stride);
      const auto column = [&](int64_t c) { return grad_product_.of(0) + first + c; };
      multiply(block, column, grad_product_.stride, factor_, to + first * stride, stride, add,
               ahead);
    }
  }

  const Problem& p_;
  const Upstream& upstream_;
  const Gradients& grads_;
  const Packed& weight_;
  ScratchRows grad_product_, room_;
  Packed factor_;
};

inline void backward_narrow(const Problem& p, const std::vector<int64_t>& live,
                            const Packed& weight, const Upstream& upstream, const Gradients& grads,
                            int threads) {
  // More slabs feed more threads, and each costs a weight's worth of memory.
  const int64_t total = live.size();
  const int64_t slabs = std::min(ceil_div(total, kChunkRows), std::max<int64_t>(16, total / 1024));
  const int64_t stride = weight.width;
  const int64_t size = grads.weight ? round_up(round_up(p.out, kTileRows) * stride, kLine) : 0;
  const Buffer<float> grad_weights(slabs * size);
  const VectorSums sums(p, slabs);
  std::vector<SlabWorker> workers;
  for (int thread = 0; thread < team_size(threads, slabs); ++thread)
    workers.emplace_back(p, upstream, grads, weight, std::min(total, kChunkRows));
  parallel_for(slabs, threads, [&](int64_t slab, int thread) {
    const int64_t first = total * slab / slabs, end = total * (slab + 1) / slabs;
    workers[thread].run(&live[first], end - first, grad_weights + slab * size, sums.part(slab));
  });

  sums.total_after(grads);
  sums.total_before(grads);
  parallel_for(grads.weight ? ceil_div(p.out, kBlockRows) : 0, threads, [&](int64_t task, int) {
    const int64_t first = task * kBlockRows, end = std::min(p.out, first + kBlockRows);
    std::fill(grads.weight + first * p.in, grads.weight + end * p.in, 0.f);
    for (int64_t slab = 0; slab < slabs; ++slab)
      for (int64_t c = first; c < end; ++c) {
        const float* from = grad_weights + slab * size + c * stride;
        float* to = grads.weight + c * p.in;
        sweep(p.in, [&](Piece piece) BK_SWEEP { piece.add(to, piece.of(from)); });
      }
  });
}

}  // namespace bk::BK_ISA
