// The passes of log_domain.h over a matrix of doubles, a row at a time.
#pragma once

#include "sinkhorn/cpu/layouts.h"

namespace bk::BK_ISA {

// e^x for x <= 700, to 1e-8. Exactly 0 below -700; keeps NaN.
BK_INLINE DVec exp(DVec x) {
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr double kRound = 0x1.8p52 + 1023, kLn2 = 0.6931471805599453;
  constexpr double kTaylor[] = {1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1, 1};
  typedef uint64_t Bits __attribute__((vector_size(sizeof(DVec))));
  const DVec rounded = x * (1 / kLn2) + kRound, fraction = x - (rounded - kRound) * kLn2;
  DVec y = splat_double(1. / 5040);
  BK_UNROLL for (const double term : kTaylor) y = y * fraction + term;
  return x < -700 ? DVec{} : y * bit_cast<DVec>(bit_cast<Bits>(rounded) << 52);
}

BK_INLINE double sum_of(DVec x) {
  double total = 0;
  BK_UNROLL for (int lane = 0; lane < kDoubleLanes; ++lane) total += x[lane];
  return total;
}

// As in Grid, each chunk of rows has its own column totals, and they are combined in order.
class LogRows {
 public:
  struct Scratch {
    BK_INLINE void add(int64_t j, DVec x) const {
      store_doubles(totals + j, load_doubles(totals + j) + x);
    }
    double* totals;
    float* row;
  };
  struct Sum {
    static constexpr double kNone = 0;
    static double of(double a, double b) { return a + b; }
  };
  struct Largest {
    static constexpr double kNone = -kDoubleInf;
    static double of(double a, double b) { return std::max(a, b); }
  };

  LogRows(const SinkhornProblem& p, int threads)
      : p_(p), threads_(threads), stride_(round_up(p.columns, kDoubleLanes)),
        totals_(ceil_div(p.rows, kChunkRows) * stride_),
        floats_(ceil_div(p.rows, kChunkRows) * stride_) {}

  Block select(int64_t item) {
    item_ = item;
    return block_ = block_of(p_, item);
  }
  int64_t count() const { return block_.rows; }
  int64_t width() const { return round_up(block_.columns, kDoubleLanes); }
  int64_t stride() const { return stride_; }

  // Calls body(row, scratch).
  template <class Body>
  void for_each(const Body& body) const {
    parallel_for(ceil_div(count(), kChunkRows), threads_, [&](int64_t chunk, int) {
      for (int64_t i = chunk * kChunkRows; i < std::min(count(), (chunk + 1) * kChunkRows); ++i)
        run_row(body, i, Scratch{totals_ + chunk * stride_, floats_ + chunk * stride_});
    });
  }

  // The same, and returns the columns' totals, which the body updates in its scratch.
  template <class Op, class Body>
  const double* reduce(const Body& body) const {
    const int64_t chunks = ceil_div(count(), kChunkRows);
    std::fill_n(+totals_, chunks * stride_, Op::kNone);
    for_each(body);
    for (int64_t chunk = 1; chunk < chunks; ++chunk)
      for (int64_t j = 0; j < width(); ++j)
        totals_[j] = Op::of(totals_[j], totals_[chunk * stride_ + j]);
    return totals_;
  }

  // Calls body(first column) for each vector of a row.
  template <class Body>
  BK_INLINE void along(const Body& body) const {
    for (int64_t j = 0, end = width(); j < end; j += kDoubleLanes) body(j);
  }

  const float* read(const View& view, int64_t i, float padding, Scratch scratch) const {
    load_row(view, view.at(0, item_, i), view.stride[3], block_.columns, scratch.row);
    std::fill(scratch.row + block_.columns, scratch.row + width(), padding);
    return scratch.row;
  }

  template <class Value>
  void write(const View& view, int64_t i, Scratch scratch, const Value& value) const {
    along([&](int64_t j) {
      *reinterpret_cast<LooseHalfVec*>(scratch.row + j) =
          __builtin_convertvector(value(j), LooseHalfVec);
    });
    store_row(view, view.at(0, item_, i), view.stride[3], block_.columns, scratch.row);
  }

 private:
  static constexpr int64_t kChunkRows = 64;

  // Never inlined, so that serial and threaded runs execute the same instructions.
  template <class Body>
  static BK_NOINLINE void run_row(const Body& body, int64_t i, Scratch scratch) {
    body(i, scratch);
  }

  const SinkhornProblem& p_;
  const int threads_;
  const int64_t stride_;
  Buffer<double> totals_;
  Buffer<float> floats_;
  int64_t item_ = 0;
  Block block_ = {};
};

}  // namespace bk::BK_ISA
