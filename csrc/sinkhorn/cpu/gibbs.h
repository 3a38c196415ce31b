// The matrix that is scaled: K_ij = 2^((x_ij - r_i - c_j) log2(e) / tau + s_i + t_j).
//
// x holds the noisy scores. r_i is the largest of row i, and c_j the largest of column j once r is
// taken off, so that at any tau each row and column starts with a 1 as its largest entry. The
// differences are taken in double, since a small tau magnifies their rounding. The shifts s and t
// are whole numbers, which the iterations move here from their scaling vectors.
// A mild matrix needs none of this: see mild.h.
#pragma once

#include "sinkhorn/cpu/grid.h"
#include "sinkhorn/cpu/mild.h"

namespace bk::BK_ISA {

template <class Layout>
class Gibbs : public Grid<Layout> {
  using Base = Grid<Layout>;
  using Base::kPanelFloats, Base::kRows;

 public:
  using Base::layout, Base::row_length, Base::column_length, Base::column_floats;

  Gibbs(const SinkhornProblem& p, int threads)
      : Base(p, threads), empty_rows(row_length()), empty_columns(column_length()), p_(p),
        mild_(p), scale_(std::min(kLog2e / p.tau, std::numeric_limits<double>::max())),
        row_max_(row_length()), column_max_(ceil_div(p.rows, Base::kChunkRows) * column_length()),
        offsets_(p.log ? column_length() : 0) {}

  // 1 where all is -inf, and otherwise 0. Added to a sum, it keeps the reciprocal finite.
  Buffer<float> empty_rows, empty_columns;

  // False if the matrix is not mild, which its first panel usually shows. Matrices that share
  // vectors never are, or one's bits would depend on the others.
  bool build_if_mild() {
    if constexpr (Layout::kMatrices == 1) {
      if (!mild_.possible()) return false;
      std::atomic<bool> mild = true;
      this->for_each_panel([&](int64_t, int64_t row) {
        if (mild && !mild_.build(layout, row, this->panel(row))) mild = false;
      });
      const Block block = layout.block();
      const auto mark = [](float* empty, int64_t size) {
        std::fill(std::fill_n(empty, size, 0.f), empty + round_up(size, kLanes), 1.f);
      };
      mark(empty_rows, block.rows);
      mark(empty_columns, block.columns);
      return is_mild_ = mild;
    }
    return false;
  }

  bool is_mild() const { return Layout::kMatrices == 1 && is_mild_; }

  BK_NOINLINE void build(const float* row_shifts, const float* column_shifts) {
    this->for_each_panel([&](int64_t chunk, int64_t row) {
      read_panel(row);
      raise_column_max(row, column_max_ + chunk * column_length());
    });
    finish_column_max();
    this->for_each_panel(
        [&](int64_t, int64_t row) { exponentiate(row, row_shifts, column_shifts); });
  }

  // The column scaling that undoes c, and so starts the iterations from exp(x / tau).
  // Where it underflows, the column is too small to count in any row's first sum.
  void first_scaling(float* v) const {
    for (int64_t j = 0; j < column_floats(); j += kLanes) {
      Vec x = to_floats(load_doubles(column_max_ + j) * scale_,
                        load_doubles(column_max_ + j + kDoubleLanes) * scale_);
      exp2<1>(&x);
      store(v + j, x);
    }
  }

  // out = u K v
  void write(const View& out, const float* u, const float* v) const {
    this->for_each_panel([&](int64_t, int64_t row) {
      const Vec* tile = this->panel(row);
      if constexpr (Layout::kMatrices == 1) {
        if (this->is_borrowing()) return layout.write_in_place(row, this->panel(row), u, v);
        if (Layout::prefers_rows(out)) return layout.write_rows(out, row, tile, u, v);
      }
      for (int64_t c = 0; c < layout.vectors(); ++c, tile += kRows) {
        layout.prefetch(out, row + kRows, c);
        Vec scaled[kRows];
        BK_UNROLL for (int r = 0; r < kRows; ++r)
          scaled[r] = tile[r] * Layout::of_row(u, row + r) * load(v + c * kLanes);
        layout.write(out, row, c, scaled);
      }
    });
  }

  // Its logarithm, from the scores, since K may have underflowed. One matrix, with no noise.
  void write_logs(const View& out, const float* u, const float* v, const float* row_shifts,
                  const float* column_shifts) {
    constexpr double kLn2 = 1 / kLog2e;
    const auto offset = [&](const float* scaling, const float* shifts, int64_t k) {
      return std::log(static_cast<double>(scaling[k])) + (is_mild() ? 0 : shifts[k] * kLn2);
    };
    if (is_mild()) {
      std::fill_n(+row_max_, layout.rows(), 0.);
      std::fill_n(+column_max_, column_floats(), 0.);
    }
    for (int64_t j = 0; j < column_floats(); ++j) offsets_[j] = offset(v, column_shifts, j);
    const double over_tau = scale_ * kLn2;
    this->for_each_panel([&](int64_t, int64_t row) {
      double row_offsets[kRows];
      for (int r = 0; r < kRows; ++r) row_offsets[r] = offset(u, row_shifts, row + r);
      for (int64_t c = 0; c < layout.vectors(); ++c) {
        layout.prefetch(p_.scores, row + kRows, c);
        layout.prefetch(out, row + kRows, c);
        Vec tile[kRows];
        layout.read(p_.scores, row, c, 0, tile);
        const auto logs = [&](int r, int half) BK_INLINE_LAMBDA {
          const int64_t j = c * kLanes + half * kDoubleLanes;
          const DVec below = below_row_max(tile, row_max_ + row, r, half);
          return (below - load_doubles(column_max_ + j)) * over_tau +
                 (load_doubles(offsets_ + j) + row_offsets[r]);
        };
        BK_UNROLL for (int r = 0; r < kRows; ++r) tile[r] = to_floats(logs(r, 0), logs(r, 1));
        layout.write(out, row, c, tile);
      }
    });
  }

 private:
  void read_panel(int64_t row) {
    Vec* const tiles = this->panel(row);
    const int64_t vectors = layout.vectors();
    read_noisy(p_, layout, row, tiles);

    Vec largest[kRows];
    BK_UNROLL for (int r = 0; r < kRows; ++r) largest[r] = splat(-kInf);
    for (int64_t c = 0; c < vectors; ++c) {
      BK_UNROLL for (int r = 0; r < kRows; ++r) largest[r] = max(largest[r], tiles[c * kRows + r]);
    }
    Layout::template fold<Max>(largest);
    BK_UNROLL for (int k = 0; k < kPanelFloats; k += kLanes) {
      const int64_t i = row * Layout::kRowFloats + k;
      const IVec empty = largest[k / kLanes] == -kInf;
      store(empty_rows + i, empty ? splat(1.f) : Vec{});
      float values[kLanes];
      store(values, empty ? Vec{} : largest[k / kLanes]);
      store_doubles(row_max_ + i, load_doubles(values));
      store_doubles(row_max_ + i + kDoubleLanes, load_doubles(values + kDoubleLanes));
    }
  }

  // Half of the lanes of x - r, for row `r` of a tile.
  static BK_INLINE DVec below_row_max(const Vec* tile, const double* row_max, int r, int half) {
    return load_doubles(reinterpret_cast<const float*>(tile + r) + half * kDoubleLanes) -
           Layout::of_row(row_max, r, half);
  }

  void raise_column_max(int64_t row, double* largest) const {
    const Vec* tile = this->panel(row);
    const double* row_max = row_max_ + row * Layout::kRowFloats;
    const bool first = row % Base::kChunkRows == 0;
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes, tile += kRows) {
      BK_UNROLL for (int half = 0; half < 2; ++half) {
        double* own = largest + j + half * kDoubleLanes;
        DVec x = first ? splat_double(-kDoubleInf) : load_doubles(own);
        BK_UNROLL for (int r = 0; r < kRows; ++r) x = max(below_row_max(tile, row_max, r, half), x);
        store_doubles(own, x);
      }
    }
  }

  void finish_column_max() {
    for (int64_t j = 0; j < column_floats(); j += kLanes) {
      DVec empty[2];
      BK_UNROLL for (int half = 0; half < 2; ++half) {
        double* own = column_max_ + j + half * kDoubleLanes;
        DVec x = load_doubles(own);
        for (int64_t chunk = 1; chunk < this->chunks(); ++chunk)
          x = max(x, load_doubles(own + chunk * column_length()));
        empty[half] = x == -kDoubleInf ? splat_double(1) : DVec{};
        store_doubles(own, x == -kDoubleInf ? DVec{} : x);
      }
      store(empty_columns + j, to_floats(empty[0], empty[1]));
    }
  }

  void exponentiate(int64_t row, const float* row_shifts, const float* column_shifts) {
    Vec* tile = this->panel(row);
    const double* row_max = row_max_ + row * Layout::kRowFloats;
    const double scale = scale_;
    for (int64_t j = 0, end = column_floats(); j < end; j += kLanes, tile += kRows) {
      const DVec low = load_doubles(column_max_ + j);
      const DVec high = load_doubles(column_max_ + j + kDoubleLanes);
      const Vec shift = load(column_shifts + j);
      BK_UNROLL for (int r = 0; r < kRows; ++r)
        tile[r] = to_floats((below_row_max(tile, row_max, r, 0) - low) * scale,
                            (below_row_max(tile, row_max, r, 1) - high) * scale) +
                  (Layout::of_row(row_shifts, row + r) + shift);
    }
    // Nothing bounds an entry whose row and column both have a sum of 0.
    if (p_.row_sums)
      for (Vec* x = this->panel(row); x < tile; ++x) *x = min(splat(126.f), *x);
    for (Vec* x = this->panel(row); x < tile; x += 4) exp2<4>(x);
  }

  const SinkhornProblem& p_;
  MildPanels mild_;
  double scale_;
  Buffer<double> row_max_;
  Buffer<double> column_max_;  // for each chunk, and then in the first for the whole matrix
  Buffer<double> offsets_;     // of the columns, in `write_logs`
  bool is_mild_ = false;
};

}  // namespace bk::BK_ISA
