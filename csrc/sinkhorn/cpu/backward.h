// The gradient of the unrolled iterations, from their vectors alone.
//
// Let f be the derivative for a, as one iteration uses it, and g the one for log v. At the last
// iteration they come from the row and column sums of the upstream gradient, times the plan unless
// the result is its logarithm. Going back through one is
//     f -= u * K (v g),   then   g = -(b v)_before * K^T (u a f),   then f = 0,
// and takes K * ((a u) (v g)^T + (u a f) (b v)_before^T) from the derivative for log K. Those outer
// products wait for the end of their epoch, and are then summed in one pass.
#pragma once

#include "sinkhorn/cpu/iterations.h"

namespace bk::BK_ISA {

template <class Layout>
class Backward : Iterations<Layout> {
  using Base = Iterations<Layout>;
  using Base::p_, Base::gibbs_, Base::sums_, Base::u_, Base::v_, Base::au_, Base::bv_;
  using Base::epoch_, Base::count_;
  static constexpr int kRows = Layout::kRows;

 public:
  Backward(const SinkhornProblem& p, int threads)
      : Base(p, threads, true), f_(gibbs_.row_length()), g_(gibbs_.column_length()),
        grad_a_(gibbs_.row_length()), grad_b_(gibbs_.column_length()),
        uaf_(p.iterations, gibbs_.row_length()) {}

  // False if the item is given up.
  bool run(int64_t item, const View& grad_out, const SinkhornGradients& grads) {
    Stopping stopping(iterations_taken(p_, item));
    if (!this->begin(item)) return false;
    if (!this->restore() && !this->iterate_all(stopping, [](int64_t) {})) return false;
    for_sums_ = Layout::kMatrices == 1 && grads.row_sums;
    if (p_.log) go_back_through_all<Layout::kMatrices == 1>(grad_out, grads.each);
    else go_back_through_all<false>(grad_out, grads.each);
    if constexpr (Layout::kMatrices == 1) {
      if (!for_sums_) return true;
      std::copy_n(+grad_a_, gibbs_.layout.block().rows, grads.row_sums + item * p_.rows);
      std::copy_n(+grad_b_, gibbs_.layout.block().columns, grads.col_sums + item * p_.columns);
    }
    return true;
  }

 private:
  template <bool Log>
  void go_back_through_all(const View& grad_out, const View& grad) {
    start<Log>(grad_out);
    for (int64_t end = count_;; --epoch_, this->build_epoch()) {
      const int64_t begin = this->epoch_starts_[epoch_];
      for (int64_t t = end - 1; t >= begin; --t) go_back(t, t == begin);
      gibbs_.for_each_panel(
          [&](int64_t, int64_t row) { add_epoch<Log>(row, begin, end, grad_out, grad); });
      if (epoch_ == 0) return;
      end = begin;
    }
  }

  // A logarithm's gradient counts only where it is not -inf by definition.
  template <bool Log>
  BK_INLINE void read_upstream(const View& grad_out, int64_t row, int64_t c, Vec* tile) const {
    gibbs_.layout.read(grad_out, row, c, 0, tile);
    if (!Log) return;
    const Vec b = load(sums_.b + c * kLanes);
    BK_UNROLL for (int r = 0; r < kRows; ++r)
      tile[r] = min(b, Layout::of_row(sums_.a, row + r)) > 0 ? tile[r] : Vec{};
    if (gibbs_.is_mild()) return;
    Vec scores[kRows];
    gibbs_.layout.read(p_.scores, row, c, 0, scores);
    BK_UNROLL for (int r = 0; r < kRows; ++r) tile[r] = scores[r] == -kInf ? Vec{} : tile[r];
  }

  template <bool Log>
  void start(const View& grad_out) {
    const float *u = u_[count_ - 1], *v = v_[count_ - 1], *au = au_, *bv = bv_[count_];
    const auto over = [](Vec x, Vec sum) BK_INLINE_LAMBDA { return sum > 0 ? x / sum : Vec{}; };
    gibbs_.for_each_panel([&](int64_t chunk, int64_t row) {
      const Vec* tile = gibbs_.panel(row);
      float* totals = gibbs_.totals(chunk);
      Vec sums[kRows] = {}, upstream[kRows];
      for (int64_t c = 0; c < gibbs_.layout.vectors(); ++c, tile += kRows) {
        gibbs_.layout.prefetch(grad_out, row + kRows, c);
        read_upstream<Log>(grad_out, row, c, upstream);
        Vec total = row % gibbs_.kChunkRows == 0 ? Vec{} : load(totals + c * kLanes);
        BK_UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r] += Log ? upstream[r] : upstream[r] * (tile[r] * load(bv + c * kLanes));
          total += Log ? upstream[r] : upstream[r] * (tile[r] * Layout::of_row(au, row + r));
        }
        store(totals + c * kLanes, total);
      }
      Layout::template fold<Add>(sums);
      BK_UNROLL for (int k = 0; k < kRows * Layout::kRowFloats; k += kLanes) {
        const int64_t i = row * Layout::kRowFloats + k;
        const Vec sum = sums[k / kLanes];
        store(f_ + i, Log ? over(sum, load(sums_.a + i)) : sum * load(u + i));
        store(grad_a_ + i, Vec{});
      }
    });
    gibbs_.finish_columns([&](int64_t j, Vec total) {
      const Vec b = load(sums_.b + j), grad = Log ? over(total, b) : total * load(v + j);
      store(g_ + j, Log ? total : weighted(b, grad));
      store(grad_b_ + j, grad);
    });
  }

  // Leaves v g in the place of v, a u in that of u, and u a f in uaf_.
  void go_back(int64_t t, bool starts_epoch) {
    float *u = u_[t], *vg = v_[t], *f = f_, *g = g_;
    float *grad_a = for_sums_ ? +grad_a_ : nullptr, *grad_b = for_sums_ && t ? +grad_b_ : nullptr;
    const float *a = sums_.a, *bv = bv_[t], *v_before = v_[t ? t - 1 : 0];
    for (int64_t j = 0; j < gibbs_.column_floats(); j += kLanes)
      store(vg + j, load(vg + j) * load(g + j));
    gibbs_.sweep(
        vg, uaf_[t],
        [=](int64_t i, Vec sums) BK_INLINE_LAMBDA {
          const Vec grad = load(f + i) - load(u + i) * sums, au = load(a + i) * load(u + i);
          if (Layout::kMatrices == 1 && grad_a) store(grad_a + i, load(grad_a + i) + grad);
          store(f + i, Vec{});
          store(u + i, au);
          return weighted(au, grad);
        },
        [=](int64_t j, Vec sums) BK_INLINE_LAMBDA {
          store(g + j, -weighted(load(bv + j), sums));
          if (Layout::kMatrices > 1 || !grad_b) return;
          Vec v = load(v_before + j);
          if (starts_epoch) take_exponent(v);
          store(grad_b + j, load(grad_b + j) - v * sums);
        });
  }

  // Adds the share of iterations begin...end-1 to a panel of `grad`. The last epoch comes first.
  template <bool Log>
  void add_epoch(int64_t row, int64_t begin, int64_t end, const View& grad_out,
                 const View& grad) const {
    const Layout& layout = gibbs_.layout;
    const float over_tau = std::min<double>(1 / p_.tau, std::numeric_limits<float>::max());
    constexpr int64_t kTilesAhead = 4;
    const bool last = end == count_;
    const Vec* tile = gibbs_.panel(row);
    for (int64_t c = 0; c < layout.vectors(); ++c, tile += kRows) {
      Vec sums[kRows], result[kRows];
      if (last) layout.prefetch(grad_out, row, c + kTilesAhead);
      layout.prefetch(grad, row, c + kTilesAhead);
      sum_outer_products(row, c * kLanes, begin, end, sums);
      if (last) read_upstream<Log>(grad_out, row, c, result);
      else layout.read(grad, row, c, 0, result);
      BK_UNROLL for (int r = 0; r < kRows; ++r) {
        if (!last) {
          result[r] -= tile[r] * sums[r] * over_tau;
        } else if (Log) {
          result[r] = (result[r] - tile[r] * sums[r]) * over_tau;
        } else {
          const Vec scaling = Layout::of_row(au_, row + r) * load(bv_[count_] + c * kLanes);
          result[r] = tile[r] * (result[r] * scaling - sums[r]) * over_tau;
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
      const Vec vg = load(v_.kept(t) + j), bv = load(bv_.kept(t) + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += Layout::of_row(u_.kept(t) + i, r) * vg;
      BK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += Layout::of_row(uaf_.kept(t) + i, r) * bv;
    }
  }

  Buffer<float> f_, g_, grad_a_, grad_b_;
  Vectors uaf_;
  bool for_sums_ = false;
};

}  // namespace bk::BK_ISA
