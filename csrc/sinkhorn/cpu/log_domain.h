// Sinkhorn's iterations on logarithms in double, for given sums that scaling vectors cannot follow:
// a histogram's tails of 1e-30, say, or a column with a sum of 0 that some row far prefers.
//
// The matrix is L_ij = log(plan_ij / (a_i b_j)). A step takes from each line the logarithm of its
// weighted sum. The backward pass puts those shifts back, one by one.
#pragma once

#include "sinkhorn/cpu/log_rows.h"
#include "sinkhorn/cpu/stopping.h"

namespace bk::BK_ISA {

class LogDomain {
 public:
  LogDomain(const SinkhornProblem& p, int threads, bool keep_history = false)
      : p_(p), rows_(p, threads), a_(p.rows), b_(rows_.stride()), logs_(p.rows * rows_.stride()),
        zeros_(rows_.stride()), history_(keep_history ? p.iterations * history_length() : 0),
        keeps_history_(keep_history) {
    std::fill_n(+zeros_, rows_.stride(), 0.);
  }

  void run(int64_t item, const View& out, float* errors) {
    Stopping stopping(p_, errors);
    stopping.report(item, iterate_all(item, stopping));
    rows_.for_each([&](int64_t i, LogRows::Scratch scratch) {
      rows_.write(out, i, scratch, [&](int64_t j) {
        const DVec x = load_doubles(row(i) + j) + (load_doubles(b_.log + j) + a_.log[i]);
        return p_.log ? x : exp(x);
      });
    });
  }

 protected:
  // The rows or the columns. A shift has two parts, since at a small tau the peak swamps the rest.
  struct Lines {
    explicit Lines(int64_t size) : sum(size), log(size), peak(size), rest(size) {}

    void read(const View& sums, int64_t item, int64_t size, int64_t padded) {
      for (int64_t k = 0; k < padded; ++k) {
        sum[k] = k < size ? sums.as<float>()[sums.at(item, k)] : 0;
        log[k] = std::log(sum[k]);
        peak[k] = rest[k] = 0;
      }
    }

    // A line with nothing in it becomes -inf.
    void set_total(int64_t k, double total) { rest[k] = total == 0 ? kDoubleInf : std::log(total); }
    double shift(int64_t k) const { return rest[k] == kDoubleInf ? 0 : peak[k] + rest[k]; }

    Buffer<double> sum, log, peak, rest;
  };

  double* row(int64_t i) const { return logs_ + i * rows_.stride(); }
  int64_t history_length() const { return rows_.stride() + p_.rows; }
  double* column_shifts(int64_t t) const { return history_ + t * history_length(); }
  double* row_shifts(int64_t t) const { return column_shifts(t) + rows_.stride(); }

  // Returns how many ran.
  int64_t iterate_all(int64_t item, Stopping& stopping) {
    begin(item);
    for (int64_t t = 0;; ++t) {
      measure_rows(t ? b_.log : zeros_);
      if (stopping.needs_error(t)) stopping.error = error();
      if (stopping.is_done(t)) return t;
      measure_columns();
      if (!keeps_history_) continue;
      for (int64_t i = 0; i < rows_.count(); ++i) row_shifts(t)[i] = a_.shift(i);
      for (int64_t j = 0; j < rows_.width(); ++j) column_shifts(t)[j] = b_.shift(j);
    }
  }

  const SinkhornProblem& p_;
  LogRows rows_;
  Lines a_, b_;

 private:
  void begin(int64_t item) {
    const double over_tau = std::min(1 / p_.tau, 1e260);  // so that no product overflows
    const Block block = rows_.select(item);
    a_.read(p_.row_sums, item, block.rows, block.rows);
    b_.read(p_.col_sums, item, block.columns, rows_.width());
    rows_.for_each([&](int64_t i, LogRows::Scratch scratch) {
      const float* scores = rows_.read(p_.scores, i, -kInf, scratch);
      rows_.along(
          [&](int64_t j) { store_doubles(row(i) + j, load_doubles(scores + j) * over_tau); });
    });
  }

  // Ends the last column step, and finds the rows' shifts for the columns' weights.
  void measure_rows(const double* log_weights) {
    rows_.for_each([&](int64_t i, LogRows::Scratch) {
      double* const logs = row(i);
      DVec largest = splat_double(-kDoubleInf), total{};
      rows_.along([&](int64_t j) {
        const DVec x =
            load_doubles(logs + j) - load_doubles(b_.peak + j) - load_doubles(b_.rest + j);
        store_doubles(logs + j, x);
        largest = max(x + load_doubles(log_weights + j), largest);
      });
      const double peak = a_.peak[i] = finite(spread_max(largest)[0]);
      rows_.along([&](int64_t j) {
        total += exp(load_doubles(logs + j) - peak + load_doubles(log_weights + j));
      });
      a_.set_total(i, sum_of(total));
    });
  }

  // Ends the row step, and finds the columns' shifts.
  void measure_columns() {
    const double* peaks = rows_.reduce<LogRows::Largest>([&](int64_t i, LogRows::Scratch scratch) {
      double *const logs = row(i), peak = a_.peak[i], rest = a_.rest[i], weight = a_.log[i];
      rows_.along([&](int64_t j) {
        const DVec x = load_doubles(logs + j) - peak - rest;
        store_doubles(logs + j, x);
        store_doubles(scratch.totals + j, max(x + weight, load_doubles(scratch.totals + j)));
      });
    });
    std::transform(peaks, peaks + rows_.width(), +b_.peak, finite);
    const double* totals = rows_.reduce<LogRows::Sum>([&](int64_t i, LogRows::Scratch scratch) {
      const double *logs = row(i), weight = a_.log[i];
      rows_.along([&](int64_t j) {
        scratch.add(j, exp(load_doubles(logs + j) - load_doubles(b_.peak + j) + weight));
      });
    });
    for (int64_t j = 0; j < rows_.width(); ++j) b_.set_total(j, totals[j]);
  }

  float error() const {
    double largest = 0;
    for (int64_t i = 0; i < rows_.count(); ++i) {
      if (a_.sum[i] == 0) continue;
      const double total = a_.rest[i] == kDoubleInf ? 0 : std::exp(a_.shift(i) + a_.log[i]);
      const double error = std::abs(total - a_.sum[i]);
      if (error > largest || std::isnan(error)) largest = error;
    }
    return static_cast<float>(largest);
  }

  static double finite(double peak) { return peak == -kDoubleInf ? 0 : peak; }

  Buffer<double> logs_, zeros_, history_;
  const bool keeps_history_;
};

// Holds D, the derivative for L, and g, its column sums.
class LogDomainBackward : LogDomain {
 public:
  LogDomainBackward(const SinkhornProblem& p, int threads)
      : LogDomain(p, threads, true), d_(p.rows * rows_.stride()), g_(rows_.stride()),
        grad_a_(p.rows), grad_b_(rows_.stride()) {}

  void run(int64_t item, const View& grad_out, const SinkhornGradients& grads) {
    Stopping stopping(iterations_taken(p_, item));
    const int64_t count = iterate_all(item, stopping);
    start(grad_out);
    for (int64_t t = count - 1; t >= 0; --t) go_back(t);
    const double over_tau = std::min<double>(1 / p_.tau, std::numeric_limits<float>::max());
    rows_.for_each([&](int64_t i, LogRows::Scratch scratch) {
      rows_.write(grads.each, i, scratch,
                  [&](int64_t j) { return load_doubles(d(i) + j) * over_tau; });
    });
    if (!grads.row_sums) return;
    const Block block = block_of(p_, item);
    std::copy_n(+grad_a_, block.rows, grads.row_sums + item * p_.rows);
    std::copy_n(+grad_b_, block.columns, grads.col_sums + item * p_.columns);
  }

 private:
  // e^x, for x beside this weight in a sum. A weight of 0 leaves x unbounded, so there it is cut,
  // as in the reference. No fp32 weight above 0 lets x reach the other bound.
  static BK_INLINE DVec exp_beside(DVec weight, DVec x) {
    return exp(min(weight == 0 ? splat_double(60) : splat_double(300), x));
  }

  double* d(int64_t i) const { return d_ + i * rows_.stride(); }

  void start(const View& grad_out) {
    const double* totals = rows_.reduce<LogRows::Sum>([&](int64_t i, LogRows::Scratch scratch) {
      const float* upstream = rows_.read(grad_out, i, 0, scratch);
      const double a = a_.sum[i];
      DVec total{};
      rows_.along([&](int64_t j) {
        const DVec x = load_doubles(row(i) + j), b = load_doubles(b_.sum + j);
        DVec grad = load_doubles(upstream + j);
        if (p_.log) grad = (a * b == 0) | (x == -kDoubleInf) ? DVec{} : grad;
        else grad *= exp_beside(a * b, x);
        store_doubles(d(i) + j, p_.log ? grad : grad * a * b);
        total += p_.log ? grad : grad * b;
        scratch.add(j, p_.log ? grad : grad * a);
      });
      grad_a_[i] = sum_of(total) / (p_.log && a != 0 ? a : 1);
    });
    for (int64_t j = 0; j < rows_.width(); ++j) {
      g_[j] = p_.log ? totals[j] : totals[j] * b_.sum[j];
      grad_b_[j] = totals[j] / (p_.log && b_.sum[j] != 0 ? b_.sum[j] : 1);
    }
  }

  void go_back(int64_t t) {
    const double* totals = rows_.reduce<LogRows::Sum>([&](int64_t i, LogRows::Scratch scratch) {
      double *const logs = row(i), *const grad = d(i);
      const double *shifts = column_shifts(t), a = a_.sum[i], shift = row_shifts(t)[i];
      DVec taken{}, left{};
      rows_.along([&](int64_t j) {
        const DVec share =
            exp_beside(splat_double(a), load_doubles(logs + j)) * load_doubles(g_ + j);
        const DVec rest = load_doubles(grad + j) - a * share;
        store_doubles(grad + j, rest);
        taken += share, left += rest;
      });
      grad_a_[i] -= sum_of(taken);
      const double f = sum_of(left);
      rows_.along([&](int64_t j) {
        const DVec x = load_doubles(logs + j) + load_doubles(shifts + j);
        const DVec b = t ? load_doubles(b_.sum + j) : splat_double(1), share = exp_beside(b, x) * f;
        store_doubles(grad + j, load_doubles(grad + j) - b * share);
        store_doubles(logs + j, x + shift);
        scratch.add(j, share);
      });
    });
    for (int64_t j = 0; t && j < rows_.width(); ++j) {
      g_[j] = -b_.sum[j] * totals[j];
      grad_b_[j] -= totals[j];
    }
  }

  Buffer<double> d_, g_, grad_a_, grad_b_;
};

}  // namespace bk::BK_ISA
