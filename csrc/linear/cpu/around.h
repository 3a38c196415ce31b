// The steps on each side of a product that the caller makes, of the live rows alone.
#pragma once

#include "steps_backward.h"

namespace bk::BK_ISA {

// Runs of live rows, which do not depend on the threads.
class Shares {
 public:
  Shares(const Rows& rows, int64_t width, int most_threads)
      : live(rows.live.size()),
        count(std::min<int64_t>(ceil_div(live, 32), 256)),
        threads(team_size(threads_for(live * width, most_threads), count)) {}

  // Calls body(share, first, end, thread), where the two in the middle count live rows.
  template <class Body>
  void each(const Body& body) const {
    parallel_for(count, threads, [&](int64_t share, int thread) {
      body(share, live * share / count, live * (share + 1) / count, thread);
    });
  }

  const int64_t live, count;
  const int threads;
};

inline void before(const Problem& p, const View& factor, int threads) {
  const Rows rows(p);
  const Shares shares(rows, p.in, threads);
  const ScratchRows room(shares.threads, 1, p.in);
  shares.each([&](int64_t, int64_t first, int64_t end, int thread) {
    for (int64_t i = first; i < end; ++i)
      write_row(factor, i, p.in, factor_row(p, rows.live[i], room.of(thread)));
  });
}

inline void after(const Problem& p, const View& product, const Results& results, int threads) {
  const Rows rows(p);
  rows.clear_masked(results.out, p.out, threads);
  rows.clear_masked(results.sums, p.out, threads);
  const Shares shares(rows, p.out, threads);
  const int64_t block = std::clamp<int64_t>(2048 / p.out, 1, kBlockRows);  // stays in L1
  const ScratchRows room(shares.threads, block + 1, p.out);
  shares.each([&](int64_t, int64_t first, int64_t end, int thread) {
    for (; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      for (int64_t r = 0; r < count; ++r)
        load_row(product, (first + r) * p.out, 1, p.out, room.of(thread, r));
      finish_rows(p, &rows.live[first], count, room.of(thread), room.stride, results,
                  room.of(thread, block));
    }
  });
}

inline void after_backward(const Problem& p, const Upstream& upstream, const View& grad_product,
                           const Gradients& grads, int threads) {
  const Rows rows(p);
  rows.clear_masked(grads.residual, p.out, threads);
  const Shares shares(rows, p.out, threads);
  const ScratchRows room(shares.threads, 2, p.out);
  const VectorSums sums(p, shares.count);
  shares.each([&](int64_t share, int64_t first, int64_t end, int thread) {
    float *grad = room.of(thread), *spare = room.of(thread, 1);
    for (int64_t i = first; i < end; ++i) {
      to_product(p, rows.live[i], upstream, grad, grads, sums.part(share), spare);
      if (grad_product) write_row(grad_product, i, p.out, grad);
    }
  });
  sums.total_after(grads);
}

inline void before_backward(const Problem& p, const View& grad_factor, const Gradients& grads,
                            int threads) {
  const Rows rows(p);
  rows.clear_masked(grads.input, p.in, threads);
  const Shares shares(rows, p.in, threads);
  const ScratchRows room(shares.threads, 2, p.in);
  const VectorSums sums(p, shares.count);
  shares.each([&](int64_t share, int64_t first, int64_t end, int thread) {
    float *grad = room.of(thread), *spare = room.of(thread, 1);
    for (int64_t i = first; i < end; ++i) {
      load_row(grad_factor, i * p.in, 1, p.in, grad);
      to_input(p, rows.live[i], grad, grads, sums.part(share), spare);
    }
  });
  sums.total_before(grads);
}

}  // namespace bk::BK_ISA
