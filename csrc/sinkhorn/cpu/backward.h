// The gradient of the unrolled iterations, from their vectors alone.
//
// Let f and g be the derivatives for log u and log v, and G the one for the result u K v. At the
// last iteration they start as the row and column sums of G * u K v. Going back through one is
//     f -= u * K (v g),   then   g = -v_before * K^T (u f),   then f = 0,
// and takes K * (u (v g)^T + (u f) v_before^T) from the derivative for log K. Those outer products
// wait for the end of their epoch, and are then summed in one pass.
#pragma once

#include "sinkhorn/cpu/iterations.h"

namespace bk::BK_ISA {

template <class Layout>
class Backward : Iterations<Layout> {
  using Base = Iterations<Layout>;
  using Base::p_, Base::gibbs_, Base::u_, Base::v_, Base::v_before_, Base::epoch_, Base::kRows;

 public:
  Backward(const SinkhornProblem& p, int threads)
      : Base(p, threads, true), f_(gibbs_.length()), g_(gibbs_.length()), last_v_(gibbs_.length()),
        uf_(p.iterations, gibbs_.length()) {}

  void run(int64_t item, const View& grad_out, const View& grad) {
    this->begin(item);
    if (!this->restore()) this->iterate_all([](int64_t) {});
    start(grad_out);
    for (int64_t end = p_.iterations;; --epoch_, this->build_epoch()) {
      const int64_t begin = this->epoch_starts_[epoch_];
      for (int64_t t = end - 1; t >= begin; --t) go_back(t);
      gibbs_.for_each_panel(
          [&](int64_t, int64_t row) { add_epoch(row, begin, end, grad_out, grad); });
      if (epoch_ == 0) return;
      end = begin;
    }
  }

 private:
  void start(const View& grad_out) {
    const float *u = u_[p_.iterations - 1], *v = v_[p_.iterations - 1];
    std::copy_n(v, gibbs_.column_floats(), +last_v_);
    gibbs_.for_each_panel([&](int64_t chunk, int64_t row) {
      const Vec* tile = gibbs_.panel(row);
      float* totals = gibbs_.totals(chunk);
      Vec sums[kRows] = {}, upstream[kRows];
      for (int64_t c = 0; c < gibbs_.layout.vectors(); ++c, tile += kRows) {
        gibbs_.layout.prefetch(grad_out, row + kRows, c);
        gibbs_.layout.read(grad_out, row, c, 0, upstream);
        Vec total = row % gibbs_.kChunkRows == 0 ? Vec{} : load(totals + c * kLanes);
        BK_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec out = tile[r] * Layout::of_row(u, row + r) * load(v + c * kLanes);
          sums[r] += upstream[r] * out;
          total += upstream[r] * out;
        }
        store(totals + c * kLanes, total);
      }
      Layout::template fold<Add>(sums);
      BK_UNROLL for (int k = 0; k < kRows * Layout::kRowFloats; k += kLanes)
        store(f_ + row * Layout::kRowFloats + k, sums[k / kLanes]);
    });
    gibbs_.finish_columns([&](int64_t j, Vec total) { store(g_ + j, total); });
  }

  // Leaves v g in the place of v, and u f in uf_.
  void go_back(int64_t t) {
    float *vg = v_[t], *f = f_, *g = g_;
    const float *u = u_[t], *v_before = v_before_[t];
    for (int64_t j = 0; j < gibbs_.column_floats(); j += kLanes)
      store(vg + j, load(vg + j) * load(g + j));
    gibbs_.sweep(
        vg, uf_[t],
        [=](int64_t i, Vec sums) BK_INLINE_LAMBDA {
          const Vec weight = load(u + i) * (load(f + i) - load(u + i) * sums);
          store(f + i, Vec{});
          return weight;
        },
        [=](int64_t j, Vec sums) BK_INLINE_LAMBDA { store(g + j, -load(v_before + j) * sums); });
  }

  // Adds the share of iterations begin...end-1 to a panel of `grad`. The last epoch comes first.
  void add_epoch(int64_t row, int64_t begin, int64_t end, const View& grad_out,
                 const View& grad) const {
    const Layout& layout = gibbs_.layout;
    const float over_tau = std::min<double>(1 / p_.tau, std::numeric_limits<float>::max());
    constexpr int64_t kTilesAhead = 4;
    const bool last = end == p_.iterations;
    const Vec* tile = gibbs_.panel(row);
    for (int64_t c = 0; c < layout.vectors(); ++c, tile += kRows) {
      Vec sums[kRows], result[kRows];
      if (last) layout.prefetch(grad_out, row, c + kTilesAhead);
      layout.prefetch(grad, row, c + kTilesAhead);
      sum_outer_products(row, c * kLanes, begin, end, sums);
      layout.read(last ? grad_out : grad, row, c, 0, result);
      BK_UNROLL for (int r = 0; r < kRows; ++r) {
        if (last) {
          const Vec uv = Layout::of_row(u_[end - 1], row + r) * load(last_v_ + c * kLanes);
          result[r] = tile[r] * (result[r] * uv - sums[r]) * over_tau;
        } else {
          result[r] -= tile[r] * sums[r] * over_tau;
        }
      }
      layout.write(grad, row, c, result);
    }
  }

  BK_INLINE void sum_outer_products(int64_t row, int64_t j, int64_t begin, int64_t end,
                                    Vec* sums) const {
    BK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] = Vec{};
    const int64_t i = row * Layout::kRowFloats;
    for (int64_t t = begin; t < end; ++t) {
      const Vec vg = load(v_[t] + j), v_before = load(v_before_[t] + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += Layout::of_row(u_[t] + i, r) * vg;
      BK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += Layout::of_row(uf_[t] + i, r) * v_before;
    }
  }

  Buffer<float> f_, g_, last_v_;
  Vectors uf_;
};

}  // namespace bk::BK_ISA
