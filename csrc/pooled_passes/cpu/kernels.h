// Compiled once for each instruction set, by csrc/isa/.
//
// Two things save products. Passes that give a token the same neighbours give it the same row,
// which is multiplied once. And up to the norm's division everything is linear, so the mean's
// products are the mean of the passes' products.
#pragma once

#include "common/sweep.h"
#include "linear/cpu/product.h"

namespace bk::BK_ISA {

constexpr int64_t kChunk = 64;  // tokens in a task

// NaN wins, and is never beaten by a number.
BK_INLINE Vec higher(Vec x, Vec best) { return x != x ? x : max(x, best); }

// One thread's scratch, and the work on one chunk of one sample.
class Worker {
 public:
  Worker(const Problem& p, const Results& r, const Packed& projection, const Packed& weight)
      : p_(p), r_(r), projection_(projection), weight_(weight), narrow_(scratch_stride(p.d)),
        wide_(scratch_stride(p.out)), centred_(scratch((kBlockRows + 1) * narrow_)),
        scaled_(scratch(kBlockRows * narrow_)), products_(scratch((kBlockRows + 1) * wide_)),
        twins_(kChunk * p.k), rows_(kChunk * p.k) {}

  // `leaders` is (1 + k, weight.width): the largest products over their deviations.
  void run(int64_t first, int64_t end, float* leaders) {
    std::fill_n(leaders, (1 + p_.k) * weight_.width, -kInf);
    int64_t count = 0;
    for (int64_t token = first; token < end; ++token) {
      if (!p_.mask || p_.mask[token]) {
        set_moments(token);
        count = list_distinct(token, twins_ + (token - first) * p_.k, count);
      } else {
        for (float* to : {r_.mean, r_.variance, r_.tokens})
          std::fill_n(to + token * p_.d, p_.d, 0.f);
      }
    }
    for (int64_t at = 0; at < count; at += kBlockRows) {
      const int64_t size = std::min(kBlockRows, count - at);
      multiply_block(rows_ + at, size);
      for (int64_t i = 0; i < size; ++i) {
        offer(rows_[at + i], i, leaders);
        const bool is_last = at + i + 1 == count || rows_[at + i + 1].pass == 0;
        if (is_last) offer_mean(rows_[at + i].token, leaders);
      }
    }
  }

 private:
  struct Row {
    int64_t token, pass;
    const int64_t* twins;  // for each pass, the first that has its row
  };

  const float* input(int64_t token, int64_t pass) const {
    return p_.passes + (pass * p_.batch * p_.n + token) * p_.d;
  }

  void set_moments(int64_t token) const {
    sweep(p_.d, [&](Piece piece) BK_SWEEP {
      const Vec origin = piece.of(input(token, 0));
      Vec shift{}, squares{};
      for (int64_t m = 1; m < p_.k; ++m) shift += piece.of(input(token, m)) - origin;
      shift /= float(p_.k);
      for (int64_t m = 0; m < p_.k; ++m) {
        const Vec step = piece.of(input(token, m)) - origin - shift;
        squares += step * step;
      }
      piece.put(r_.mean + token * p_.d, origin + shift);
      piece.put(r_.variance + token * p_.d, squares / float(p_.k));
    });
  }

  int64_t list_distinct(int64_t token, int64_t* twins, int64_t count) const {
    for (int64_t m = 0; m < p_.k; ++m) {
      int64_t twin = 0;
      while (twin < m && std::memcmp(input(token, twin), input(token, m), 4 * p_.d)) ++twin;
      twins[m] = twin;
      if (twin == m) rows_[count++] = {token, m, twins};
    }
    return count;
  }

  void multiply_block(const Row* rows, int64_t size) const {
    Lookahead none;
    const auto attended = [&](int64_t i) { return input(rows[i].token, rows[i].pass); };
    multiply(size, attended, 1, projection_, centred_, narrow_, false, none);
    for (int64_t i = 0; i < size; ++i) {
      float *row = centred_ + i * narrow_, *scaled = scaled_ + i * narrow_;
      const float* residual = p_.residual + rows[i].token * p_.d;
      Vec sum{};
      sweep(p_.d, [&](Piece piece) BK_SWEEP {
        const Vec x = piece.of(row) + piece.of(p_.projection_bias) + piece.of(residual);
        piece.put(row, x);
        sum += x;
      });
      const float mean = reduce_sum(sum) / p_.d;
      sweep(p_.d, [&](Piece piece) BK_SWEEP {
        piece.put(row, piece.of(row) - mean);
        piece.put(scaled, piece.of(row) * piece.of(p_.norm_weight));
      });
    }
    const auto scaled = [&](int64_t i) { return scaled_ + i * narrow_; };
    multiply(size, scaled, 1, weight_, products_, wide_, false, none);
  }

  float inverse_deviation(const float* centred) const {
    Vec squares{};
    sweep(p_.d, [&](Piece piece) BK_SWEEP { squares += piece.of(centred) * piece.of(centred); });
    return 1 / std::sqrt(reduce_sum(squares) / p_.d + p_.eps);
  }

  void compete(const float* products, float scale, float* leaders) const {
    for (int64_t c = 0; c < weight_.width; c += kLanes)
      store(leaders + c, higher(load(products + c) * scale, load(leaders + c)));
  }

  // The scratch row after the block's holds the token's mean so far.
  void offer(const Row& row, int64_t i, float* leaders) const {
    const float scale = inverse_deviation(centred_ + i * narrow_);
    float share = 0;
    for (int64_t m = row.pass; m < p_.k; ++m) {
      if (row.twins[m] != row.pass) continue;
      compete(products_ + i * wide_, scale, leaders + (1 + m) * weight_.width);
      share += 1;
    }
    share /= p_.k;
    const auto add = [&](float* rows, int64_t stride, int64_t width) {
      float* mean = rows + kBlockRows * stride;
      for (int64_t c = 0; c < width; c += kLanes)
        store(mean + c, share * load(rows + i * stride + c) + (row.pass ? load(mean + c) : Vec{}));
    };
    add(centred_, narrow_, p_.d);
    add(products_, wide_, weight_.width);
  }

  void offer_mean(int64_t token, float* leaders) const {
    const float* centred = centred_ + kBlockRows * narrow_;
    const float scale = inverse_deviation(centred);
    compete(products_ + kBlockRows * wide_, scale, leaders);
    sweep(p_.d, [&](Piece piece) BK_SWEEP {
      const Vec x = piece.of(centred) * scale * piece.of(p_.norm_weight) + piece.of(p_.norm_bias);
      piece.put(r_.tokens + token * p_.d, x);
    });
  }

  const Problem& p_;
  const Results& r_;
  const Packed &projection_, &weight_;
  const int64_t narrow_, wide_;
  Buffer<float> centred_, scaled_, products_;
  Buffer<int64_t> twins_;
  Buffer<Row> rows_;
};

inline void forward(const Problem& p, const Results& r, int threads) {
  Packed projection(p.d, p.d), weight(p.d, p.out);
  projection.set_columns(p.d, p.projection, threads);
  weight.set_columns(p.d, p.weight, threads);
  std::vector<float> offsets(p.bias, p.bias + p.out);
  for (int64_t c = 0; c < p.out; ++c) {
    Vec sum{};
    const float* row = p.weight + c * p.d;
    sweep(p.d, [&](Piece piece) BK_SWEEP { sum += piece.of(row) * piece.of(p.norm_bias); });
    offsets[c] += reduce_sum(sum);
  }

  const int64_t chunks = ceil_div(p.n, kChunk), sets = 1 + p.k;
  const Buffer<float> leaders(p.batch * chunks * sets * weight.width);
  std::vector<Worker> workers;
  for (int t = 0; t < team_size(threads, p.batch * chunks); ++t)
    workers.emplace_back(p, r, projection, weight);
  parallel_for(p.batch * chunks, threads, [&](int64_t task, int thread) {
    const int64_t start = task / chunks * p.n, first = task % chunks * kChunk;
    workers[thread].run(start + first, start + std::min(p.n, first + kChunk),
                        leaders + task * sets * weight.width);
  });

  parallel_for(p.batch * sets, threads, [&](int64_t task, int) {
    const float* from = leaders + (task / sets * chunks * sets + task % sets) * weight.width;
    sweep(p.out, [&](Piece piece) BK_SWEEP {
      Vec best = splat(-kInf);
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        best = higher(piece.of(from + chunk * sets * weight.width), best);
      piece.put(r.peaks + task * p.out, higher(best + piece.of(offsets.data()), Vec{}));
    });
  });
}

const Kernels kernels{forward};

}  // namespace bk::BK_ISA
