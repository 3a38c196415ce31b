// A block of tokens is multiplied into scratch and pooled there, so no feature is ever stored.
//
// The real tokens of all samples are cut into chunks. Each chunk leaves a row of leaders for each
// sample that it touches, and a sample's rows are then merged in order.
#pragma once

#include "common/sweep.h"
#include "linear/cpu/product.h"

namespace bk::BK_ISA {

constexpr int64_t kChunkRows = 8 * kBlockRows;
constexpr int64_t kPanelFloats = 1 << 16;  // of the weight, so that a task's share stays in L2

// Each feature's largest product so far, and its token. Rows hold whole strips.
class Leaders {
 public:
  Leaders(int64_t rows, int64_t out)
      : width_(round_up(out, kStrip)), values_(rows * width_), tokens_(rows * width_) {}

  // Offers one token's products for the columns from `first` on.
  void offer(int64_t row, int64_t first, int64_t count, const float* products, int32_t token,
             bool is_first) const {
    float* values = values_ + row * width_ + first;
    int32_t* tokens = tokens_ + row * width_ + first;
    for (int64_t c = 0; c < count; c += kLanes) {
      if (is_first) {
        store(values + c, load(products + c));
        store(tokens + c, IVec{} + token);
      } else {
        compete(values + c, tokens + c, load(products + c), IVec{} + token);
      }
    }
  }

  void merge(int64_t into, int64_t from) const {
    for (int64_t c = 0; c < width_; c += kLanes)
      compete(values_ + into * width_ + c, tokens_ + into * width_ + c,
              load(values_ + from * width_ + c), load(tokens_ + from * width_ + c));
  }

  void finish(const Problem& p, int64_t row, float* peaks, int32_t* winners) const {
    for (int64_t c = 0; c < p.out; ++c) {
      const float peak = values_[row * width_ + c] + (p.bias ? p.bias[c] : 0);
      peaks[c] = peak <= 0 ? 0 : peak;
      winners[c] = peak <= 0 ? -1 : tokens_[row * width_ + c];
    }
  }

 private:
  // NaN wins, and is never beaten by a number.
  static BK_INLINE void compete(float* values, int32_t* tokens, Vec value, IVec token) {
    const Vec best = load(values);
    store(values, value > best ? value : value != value ? value : best);
    store(tokens, value > best ? token : value != value ? token : load(tokens));
  }

  const int64_t width_;
  Buffer<float> values_;
  Buffer<int32_t> tokens_;
};

// The real tokens, as rows of the input, and where each sample's start among them.
struct Tokens {
  explicit Tokens(const Problem& p) : starts(p.batch + 1) {
    rows.reserve(p.batch * p.n);
    for (int64_t b = 0; b < p.batch; ++b) {
      for (int64_t row = b * p.n; row < (b + 1) * p.n; ++row)
        if (!p.mask || p.mask[row]) rows.push_back(row);
      starts[b + 1] = rows.size();
    }
  }

  std::vector<int64_t> rows, starts;
};

// Both the sample and the chunk only ever rise, so their sum tells the rows of leaders apart.
inline int64_t leaders_row(int64_t sample, int64_t index) { return sample + index / kChunkRows; }

inline void pool_chunk(const Problem& p, const Tokens& real, int64_t chunk, const Packed& panel,
                       int64_t column, float* products, const Leaders& leaders) {
  const int64_t begin = chunk * kChunkRows, stride = scratch_stride(panel.columns);
  const int64_t end = std::min<int64_t>(real.rows.size(), begin + kChunkRows);
  for (int64_t first = begin; first < end; first += kBlockRows) {
    const int64_t count = std::min(kBlockRows, end - first);
    const auto input = [&](int64_t r) { return p.input + real.rows[first + r] * p.in; };
    Lookahead ahead;
    for (int64_t r = count; r < std::min(2 * kBlockRows, end - first); ++r)
      ahead.add(input(r), p.in);
    multiply(count, input, 1, panel, products, stride, false, ahead);
    for (int64_t r = 0; r < count; ++r) {
      const int64_t index = first + r, sample = real.rows[index] / p.n;
      leaders.offer(leaders_row(sample, index), column, panel.width, products + r * stride,
                    real.rows[index] % p.n, index == begin || index == real.starts[sample]);
    }
  }
}

inline void forward(const Problem& p, float* peaks, int32_t* winners, int threads) {
  const int64_t columns = std::min(p.out, round_up(ceil_div(kPanelFloats, p.in), kStrip));
  std::vector<Packed> panels;
  for (int64_t column = 0; column < p.out; column += columns) {
    panels.emplace_back(p.in, std::min(columns, p.out - column));
    panels.back().set_columns(p.in, p.weight + column * p.in, threads);
  }

  const Tokens real(p);
  const int64_t chunks = ceil_div(real.rows.size(), kChunkRows), tasks = chunks * panels.size();
  const int64_t size = kBlockRows * scratch_stride(columns);
  const Buffer<float> products = scratch(team_size(threads, tasks) * size);
  const Leaders leaders(p.batch + chunks, p.out);
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    const int64_t panel = task / chunks;
    pool_chunk(p, real, task % chunks, panels[panel], panel * columns, products + thread * size,
               leaders);
  });

  parallel_for(p.batch, threads, [&](int64_t b, int) {
    if (real.starts[b] == real.starts[b + 1]) {
      std::fill_n(peaks + b * p.out, p.out, 0.f);
      std::fill_n(winners + b * p.out, p.out, -1);
      return;
    }
    const int64_t first = leaders_row(b, real.starts[b]);
    for (int64_t row = first + 1; row <= leaders_row(b, real.starts[b + 1] - 1); ++row)
      leaders.merge(first, row);
    leaders.finish(p, first, peaks + b * p.out, winners + b * p.out);
  });
}

}  // namespace bk::BK_ISA
