// Sinkhorn's iterations on scaling vectors: u = 1 / (K (b v)), then v = 1 / (K^T (a u)), for the
// rows' sums a and the columns' sums b. The plan is (a u) K (b v). Leaving the sums out of u and v
// keeps those finite where a sum is 0, which its derivative needs.
//
// With equal sums, one iteration changes an entry of u or v by a factor of the longer side at most.
// So it is enough to look at v now and then. If it has drifted, the exponents of u and v move into
// K, which is built afresh; that starts a new epoch. A mild matrix has only one.
//
// Given sums allow any change, so each iteration is checked, and a matrix whose vectors leave their
// range is given up: log_domain.h takes it.
#pragma once

#include "sinkhorn/cpu/gibbs.h"
#include "sinkhorn/cpu/stopping.h"
#include "sinkhorn/cpu/sums.h"

namespace bk::BK_ISA {

// Vectors of equal length. With a count of 1 or 2, the indices take them in turn.
class Vectors {
 public:
  Vectors(int64_t count, int64_t length)
      : mask_(count <= 2 ? count - 1 : -1), stride_(length + kStagger),
        data_(length + (count - 1) * stride_) {}
  float* operator[](int64_t index) const { return kept(index & mask_); }
  float* kept(int64_t index) const { return data_ + index * stride_; }  // below the count

 private:
  static constexpr int64_t kStagger = 16;  // spreads them over the cache's sets
  int64_t mask_, stride_;
  Buffer<float> data_;
};

template <class Layout>
class Iterations {
 public:
  Iterations(const SinkhornProblem& p, int threads, bool keep_history = false)
      : p_(p), gibbs_(p, threads), sums_(p), period_(iterations_between_looks(p)),
        kept_epochs_(keep_history ? ceil_div(p.iterations, period_) : 1),
        u_(keep_history ? p.iterations : 2, gibbs_.row_length()),
        v_(keep_history ? p.iterations : 2, gibbs_.column_length()),
        bv_(keep_history ? p.iterations + 1 : 1, gibbs_.column_length()),
        row_shifts_(kept_epochs_, gibbs_.row_length()),
        column_shifts_(kept_epochs_, gibbs_.column_length()), au_(gibbs_.row_length()),
        epoch_starts_(kept_epochs_) {}

  // False if the item is given up.
  bool run(int64_t item, const View& out, float* errors) {
    Stopping stopping(p_, errors);
    if constexpr (Layout::kMatrices == 1) gibbs_.place(Layout(p_, item).room_in(out));
    if (!begin(item) || !iterate_all(stopping, [&](int64_t t) { save(t); })) {
      if (p_.history) std::fill_n(history(0), p_.iterations * (p_.rows + p_.columns), kNotSaved);
      return false;
    }
    stopping.report(item, count_);
    if constexpr (Layout::kMatrices == 1) {
      if (p_.log) {
        gibbs_.write_logs(out, au_, bv_[count_], row_shifts_[epoch_], column_shifts_[epoch_]);
        return true;
      }
    }
    gibbs_.write(out, au_, bv_[count_]);
    return true;
  }

 protected:
  bool begin(int64_t item) {
    gibbs_.layout = Layout(p_, item);
    item_ = item;
    if (!sums_.read(gibbs_.layout)) return false;
    epoch_ = 0;
    epoch_starts_[0] = 0;
    if (gibbs_.build_if_mild()) {
      std::fill_n(bv_[0], gibbs_.column_length(), 1.f);
      return true;
    }
    std::fill_n(row_shifts_[0], gibbs_.row_length(), 0.f);
    std::fill_n(column_shifts_[0], gibbs_.column_length(), 0.f);
    build_epoch();
    gibbs_.first_scaling(bv_[0]);
    return true;
  }

  // A plan's error shows in the next iteration's row step, so that one is tried before it is due.
  template <class After>
  bool iterate_all(Stopping& stopping, const After& after) {
    for (int64_t t = 0, look = gibbs_.is_mild() ? -1 : period_;; ++t) {
      const bool tried = Layout::kMatrices == 1 && stopping.needs_error(t);
      if (tried) {
        if (!iterate(t)) return false;
        stopping.error = error_before(t);
      }
      if (stopping.is_done(t)) {
        count_ = t;
        weigh_last();
        return true;
      }
      const bool absorbed = t == look && absorb_if_drifted(t);
      if (t == look) look += period_;
      if ((absorbed || !tried) && !iterate(t)) return false;
      after(t);
    }
  }

  // Reads what `save` wrote. False if the iterations have to run again.
  bool restore() {
    if constexpr (Layout::kMatrices == 1) {
      if (!p_.history) return false;
      const Block block = gibbs_.layout.block();
      const auto read = [](const float* from, int64_t size, float* to) {
        std::fill(std::copy_n(from, size, to), to + round_up(size, kLanes), 1.f);
      };
      for (int64_t t = 0; t < p_.iterations; ++t) {
        if (block.rows > 0 && *history(t) == kNotSaved) return false;
        read(history(t), block.rows, u_[t]);
        read(history(t) + p_.rows, block.columns, v_[t]);
        multiply(sums_.b, v_[t], gibbs_.column_floats(), bv_[t + 1]);
      }
      count_ = p_.iterations;
      weigh_last();
      return true;
    }
    return false;
  }

  void build_epoch() { gibbs_.build(row_shifts_[epoch_], column_shifts_[epoch_]); }

  const SinkhornProblem& p_;
  Gibbs<Layout> gibbs_;
  Sums<Layout> sums_;
  int64_t period_, kept_epochs_, item_ = 0, epoch_ = 0, count_ = 0;
  Vectors u_, v_;                       // for each iteration, on the scale of its own epoch
  Vectors bv_;                          // b v before each iteration, and after the last
  Vectors row_shifts_, column_shifts_;  // for each epoch
  Buffer<float> au_;                    // a u in the last iteration
  Buffer<int64_t> epoch_starts_;

 private:
  // Between looks u and v stay near 2^±32, so what underflows in K is near 2^-62 in the result.
  static constexpr float kDrift = 0x1p20f;
  static int64_t iterations_between_looks(const SinkhornProblem& p) {
    int bits = 1;
    while ((int64_t{1} << bits) < std::max(p.rows, p.columns)) ++bits;
    return p.row_sums ? 1 : std::max(1, 12 / bits);
  }

  // The history has no room for the shifts of later epochs, so there it holds a mark instead of u.
  static constexpr float kNotSaved = -1;
  float* history(int64_t t) const {
    return p_.history + (item_ * p_.iterations + t) * (p_.rows + p_.columns);
  }

  void save([[maybe_unused]] int64_t t) const {
    if constexpr (Layout::kMatrices == 1) {
      if (!p_.history) return;
      const Block block = gibbs_.layout.block();
      if (epoch_ == 0) std::copy_n(u_[t], block.rows, history(t));
      else std::fill_n(history(t), block.rows, kNotSaved);
      std::copy_n(v_[t], block.columns, history(t) + p_.rows);
    }
  }

  // False if the vectors have left their range.
  BK_INLINE bool iterate(int64_t t) {
    if (sums_.are_one) sweep<false>(t);
    else sweep<true>(t);
    return Layout::kMatrices > 1 || !p_.row_sums ||
           (in_range(u_[t], gibbs_.row_floats()) && in_range(v_[t], gibbs_.column_floats()));
  }

  template <bool Weighted>
  BK_INLINE void sweep(int64_t t) {
    float *u = u_[t], *v = v_[t], *bv = bv_[t + 1];
    const float *a = sums_.a, *b = sums_.b;
    const float *empty_rows = gibbs_.empty_rows, *empty_columns = gibbs_.empty_columns;
    gibbs_.sweep(
        bv_[t], Weighted ? +au_ : u,
        [=](int64_t i, Vec sums) BK_INLINE_LAMBDA {
          const Vec scaling = 1.f / (sums + load(empty_rows + i));
          if (!Weighted) return scaling;
          store(u + i, scaling);
          return scaling * load(a + i);
        },
        [=](int64_t j, Vec sums) BK_INLINE_LAMBDA {
          const Vec scaling = 1.f / (sums + load(empty_columns + j));
          store(v + j, scaling);
          store(bv + j, Weighted ? scaling * load(b + j) : scaling);
        });
  }

  // With sums from 2^-40 to 2^20, no scaling then underflows when it is weighted, and what has
  // underflowed in K is under 2^-26 of any sum. Nothing has in a mild matrix. NaN is out of range.
  bool in_range(const float* x, int64_t size) const {
    const float most = gibbs_.is_mild() ? 0x1p80f : 0x1p40f, least = 1 / most;
    IVec inside = ~IVec{};
    for (int64_t k = 0; k < size; k += kLanes)
      inside &= (load(x + k) <= most) & (load(x + k) >= least);
    return reduce_max(inside ? Vec{} : splat(1.f)) == 0;
  }

  float error_before(int64_t t) const {
    Vec largest{}, total{};
    for (int64_t i = 0; i < gibbs_.row_floats(); i += kLanes) {
      const Vec excess = load(u_[t - 1] + i) / load(u_[t] + i) - 1.f;
      const Vec error = load(sums_.a + i) * (max(excess, -excess) + load(gibbs_.empty_rows + i));
      largest = max(largest, error);
      total += error;
    }
    return std::isnan(reduce_sum(total)) ? std::nanf("") : reduce_max(largest);
  }

  static void multiply(const float* x, const float* y, int64_t size, float* to) {
    for (int64_t k = 0; k < size; k += kLanes) store(to + k, load(x + k) * load(y + k));
  }

  void weigh_last() {
    multiply(sums_.a, u_[count_ - 1], gibbs_.row_floats(), au_);
    multiply(sums_.b, v_[count_ - 1], gibbs_.column_floats(), bv_[count_]);
  }

  // Before iteration t. Matrices that have not drifted, NaN ones included, keep their bits.
  bool absorb_if_drifted(int64_t t) {
    Vec highest = splat(1.f), lowest = highest;
    for (int64_t j = 0; j < gibbs_.column_floats(); j += kLanes) {
      highest = max(load(v_[t - 1] + j), highest);
      lowest = min(load(v_[t - 1] + j), lowest);
    }
    const Vec drift = max(highest, 1.f / lowest);
    if (reduce_max(drift) <= kDrift) return false;

    const IVec drifted = Layout::matrix_max(drift) > kDrift;
    for (int64_t i = 0; i < gibbs_.row_floats(); i += kLanes)
      absorb(load(u_[t - 1] + i), drifted, row_shifts_, i);
    for (int64_t j = 0; j < gibbs_.column_floats(); j += kLanes) {
      const Vec rest = absorb(load(v_[t - 1] + j), drifted, column_shifts_, j);
      store(bv_[t] + j, rest * load(sums_.b + j));
    }
    ++epoch_;
    if (epoch_ < kept_epochs_) epoch_starts_[epoch_] = t;
    build_epoch();
    return true;
  }

  // Adds the exponent of x to the next epoch's shifts, and returns what is left of x.
  BK_INLINE Vec absorb(Vec x, IVec drifted, const Vectors& shifts, int64_t at) const {
    Vec rest = x;
    const Vec exponent = take_exponent(rest);
    store(shifts[epoch_ + 1] + at, load(shifts[epoch_] + at) + (drifted ? exponent : Vec{}));
    return drifted ? rest : x;
  }
};

}  // namespace bk::BK_ISA
