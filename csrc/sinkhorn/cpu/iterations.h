// Sinkhorn's iterations on scaling vectors: u = 1 / (K v), then v = 1 / (K^T u).
//
// One iteration changes an entry of u or v by a factor of n at most. So it is enough to look at v
// now and then. If it has drifted, the exponents of u and v move into K, which is built afresh;
// that starts a new epoch. A mild matrix has only one.
#pragma once

#include "sinkhorn/cpu/gibbs.h"

namespace bk::BK_ISA {

// Vectors of equal length. With a count of 1, every index gives the same one.
class Vectors {
 public:
  Vectors(int64_t count, int64_t length)
      : stride_(count == 1 ? 0 : length + kStagger), data_(length + (count - 1) * stride_) {}
  float* operator[](int64_t index) const { return data_ + index * stride_; }

 private:
  static constexpr int64_t kStagger = 16;  // spreads them over the cache's sets
  int64_t stride_;
  Buffer<float> data_;
};

template <class Layout>
class Iterations {
 public:
  Iterations(const SinkhornProblem& p, int threads, bool keep_history = false)
      : p_(p), gibbs_(p, threads), period_(iterations_between_looks(p.n)),
        kept_(keep_history ? p.iterations : 1), kept_epochs_(ceil_div(kept_, period_)),
        u_(kept_, gibbs_.length()), v_(kept_, gibbs_.length()), v_before_(kept_, gibbs_.length()),
        row_shifts_(kept_epochs_, gibbs_.length()), column_shifts_(kept_epochs_, gibbs_.length()),
        epoch_starts_(kept_epochs_) {}

  void run(int64_t item) {
    begin(item);
    iterate_all([&](int64_t t) { save(t); });
  }

  // out = u K v
  void write(const View& out) const {
    const float *u = u_[p_.iterations - 1], *v = v_[p_.iterations - 1];
    gibbs_.for_each_panel([&](int64_t, int64_t row) {
      const Vec* tile = gibbs_.panel(row);
      if constexpr (Layout::kMatrices == 1)
        if (Layout::prefers_rows(out)) return gibbs_.layout.write_rows(out, row, tile, u, v);
      for (int64_t c = 0; c < gibbs_.layout.vectors(); ++c, tile += kRows) {
        gibbs_.layout.prefetch(out, row + kRows, c);
        Vec scaled[kRows];
        BK_UNROLL for (int r = 0; r < kRows; ++r)
          scaled[r] = tile[r] * Layout::of_row(u, row + r) * load(v + c * kLanes);
        gibbs_.layout.write(out, row, c, scaled);
      }
    });
  }

 protected:
  static constexpr int kRows = Layout::kRows;

  void begin(int64_t item) {
    gibbs_.layout = Layout(p_, item);
    epoch_ = 0;
    epoch_starts_[0] = 0;
    mild_ = gibbs_.build_if_mild();
    if (is_mild()) {
      std::fill_n(v_before_[0], gibbs_.length(), 1.f);
      return;
    }
    std::fill_n(row_shifts_[0], gibbs_.length(), 0.f);
    std::fill_n(column_shifts_[0], gibbs_.length(), 0.f);
    build_epoch();
    gibbs_.first_scaling(v_before_[0]);
  }

  template <class After>
  void iterate_all(const After& after) {
    for (int64_t t = 0, look = is_mild() ? -1 : period_; t < p_.iterations; ++t) {
      if (t == look) {
        absorb_if_drifted(t);
        look += period_;
      }
      iterate(t);
      after(t);
    }
  }

  // Reads what `save` wrote. False if the iterations have to run again.
  bool restore() {
    if constexpr (Layout::kMatrices == 1) {
      if (!p_.history) return false;
      const Layout& layout = gibbs_.layout;
      const auto read = [&](int64_t row, float* to) {
        std::copy_n(layout.row_of(p_.history, row), layout.size(), to);
        std::fill(to + layout.size(), to + layout.rows(), 1.f);
      };
      for (int64_t t = 0; t < p_.iterations; ++t) {
        if (layout.size() > 0 && *layout.row_of(p_.history, 2 * t) == kNotSaved) return false;
        read(2 * t, u_[t]);
        read(2 * t + 1, v_[t]);
        if (t > 0) read(2 * t - 1, v_before_[t]);
      }
      return true;
    }
    return false;
  }

  void build_epoch() { gibbs_.build(row_shifts_[epoch_], column_shifts_[epoch_]); }

  const SinkhornProblem& p_;
  Gibbs<Layout> gibbs_;
  int64_t period_, kept_, kept_epochs_, epoch_ = 0;
  Vectors u_, v_, v_before_;            // for each iteration, on the scale of its own epoch
  Vectors row_shifts_, column_shifts_;  // for each epoch
  Buffer<int64_t> epoch_starts_;
  bool mild_ = false;

 private:
  // Between looks u and v stay near 2^±32, so what underflows in K is near 2^-62 in the result.
  static constexpr float kDrift = 0x1p20f;
  static int64_t iterations_between_looks(int64_t n) {
    int bits = 1;
    while ((int64_t{1} << bits) < n) ++bits;
    return std::max(1, 12 / bits);
  }

  bool is_mild() const { return Layout::kMatrices == 1 && mild_; }

  // The history has no room for the shifts of later epochs, so there it holds a mark instead of u.
  static constexpr float kNotSaved = -1;
  void save([[maybe_unused]] int64_t t) const {
    if constexpr (Layout::kMatrices == 1) {
      if (!p_.history) return;
      const Layout& layout = gibbs_.layout;
      if (epoch_ == 0) std::copy_n(u_[t], layout.size(), layout.row_of(p_.history, 2 * t));
      else std::fill_n(layout.row_of(p_.history, 2 * t), layout.size(), kNotSaved);
      std::copy_n(v_[t], layout.size(), layout.row_of(p_.history, 2 * t + 1));
    }
  }

  void iterate(int64_t t) {
    float *v = v_[t], *next = t + 1 < p_.iterations ? v_before_[t + 1] : v;
    const float *empty_rows = gibbs_.empty_rows, *empty_columns = gibbs_.empty_columns;
    gibbs_.sweep(
        v_before_[t], u_[t],
        [=](int64_t i, Vec sums) BK_INLINE_LAMBDA { return 1.f / (sums + load(empty_rows + i)); },
        [=](int64_t j, Vec sums) BK_INLINE_LAMBDA {
          const Vec scaling = 1.f / (sums + load(empty_columns + j));
          store(v + j, scaling);
          store(next + j, scaling);
        });
  }

  // Before iteration t. Matrices that have not drifted, NaN ones included, keep their bits.
  void absorb_if_drifted(int64_t t) {
    Vec highest = splat(1.f), lowest = highest;
    for (int64_t j = 0; j < gibbs_.column_floats(); j += kLanes) {
      highest = max(load(v_[t - 1] + j), highest);
      lowest = min(load(v_[t - 1] + j), lowest);
    }
    const Vec drift = max(highest, 1.f / lowest);
    if (reduce_max(drift) <= kDrift) return;

    const IVec drifted = Layout::matrix_max(drift) > kDrift;
    for (int64_t i = 0; i < gibbs_.row_floats(); i += kLanes)
      absorb(load(u_[t - 1] + i), drifted, row_shifts_, i);
    for (int64_t j = 0; j < gibbs_.column_floats(); j += kLanes)
      store(v_before_[t] + j, absorb(load(v_[t - 1] + j), drifted, column_shifts_, j));
    ++epoch_;
    if (epoch_ < kept_epochs_) epoch_starts_[epoch_] = t;
    build_epoch();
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
