// What the backward pass does for a weight of any size.
#pragma once

#include "backward_narrow.h"
#include "backward_wide.h"

namespace bk::BK_ISA {

inline void backward(const Problem& p, const Upstream& upstream, const Gradients& grads,
                     int threads) {
  if (is_wide(p)) {
    prefer_huge_pages(grads.input.data, p.rows * p.in);
    prefer_huge_pages(grads.residual.data, p.rows * p.out);
    prefer_huge_pages(grads.weight, p.out * p.in);
  }
  const Rows rows(p);
  rows.clear_masked(grads.input, p.in, threads);
  rows.clear_masked(grads.residual, p.out, threads);

  constexpr int64_t kShare = 64;
  Packed weight(grads.reach_input() ? p.out : 0, p.in);
  weight.depth = grads.reach_input() ? p.out : 0;
  if (is_wide(p)) prefer_huge_pages(weight.strip(0, 0, 0), weight.depth * p.in);
  const int packers = threads_for(p.in * p.out / 4, threads);
  parallel_for(ceil_div(weight.depth, kShare), packers, [&](int64_t task, int) {
    for (int64_t t = task * kShare; t < std::min(p.out, (task + 1) * kShare); ++t)
      weight.set_row(t, p.weight + t * p.in);
  });

  if (is_wide(p)) WideBackward(p, rows.live, weight, upstream, grads, threads).run();
  else backward_narrow(p, rows.live, weight, upstream, grads, threads);
}

}  // namespace bk::BK_ISA
