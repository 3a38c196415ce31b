// Compiled once for each instruction set, by csrc/isa/. A task is one array of one sample.
#pragma once

#include "common/sweep.h"

namespace bk::BK_ISA {

constexpr float kVarianceFloor = 1e-8f;
constexpr int64_t kRun = 64;  // rows in a partial sum, so that rounding does not grow with n

inline float real_count(const Problem& p, int64_t b) {
  const int64_t count = p.mask ? std::count(p.mask + b * p.n, p.mask + (b + 1) * p.n, true) : p.n;
  return std::max<int64_t>(count, 1);
}

// to[c] = Σ_t rows[t][c] / count
inline void column_means(const float* rows, int64_t n, int64_t d, float count, float* to) {
  std::fill_n(to, d, 0.f);
  for (int64_t first = 0; first < n; first += kRun)
    sweep(d, [&](Piece piece) BK_SWEEP {
      Vec sum{};
      for (int64_t t = first; t < std::min(n, first + kRun); ++t) sum += piece.of(rows + t * d);
      piece.add(to, sum / count);
    });
}

inline float row_sum(const float* row, int64_t d) {
  if (d < kLanes) return std::accumulate(row, row + d, 0.f);
  Vec sum{};
  sweep(d, [&](Piece piece) BK_SWEEP { sum += piece.of(row); });
  return reduce_sum(sum);
}

// NaN wins, and is never beaten by a number.
inline void column_peaks(const float* rows, int64_t m, int64_t c, float* to) {
  std::fill_n(to, c, 0.f);
  for (int64_t t = 0; t < m; t += 4) {
    const float* four[4];
    BK_UNROLL for (int r = 0; r < 4; ++r) four[r] = rows + std::min(t + r, m - 1) * c;
    sweep(c, [&](Piece piece) BK_SWEEP {
      Vec peak = piece.of(to);
      BK_UNROLL for (int r = 0; r < 4; ++r) {
        const Vec x = piece.of(four[r]);
        peak = x != x ? x : max(x, peak);
      }
      piece.put(to, peak);
    });
  }
}

inline void forward(const Problem& p, const Results<float>& r, int threads) {
  constexpr int64_t kFewestShared = 1 << 16;  // numbers; fewer do not repay waking the threads
  if (p.batch * (p.m * p.c + 2 * p.rows * p.d) < kFewestShared) threads = 1;
  parallel_for(3 * p.batch, threads, [&](int64_t task, int) {
    const int64_t b = task / 3, start = b * p.rows * p.d;
    float *mean = r.moments + b * 2 * p.d, *deviation = mean + p.d;
    if (task % 3 == 0) return column_peaks(p.features + b * p.m * p.c, p.m, p.c, r.peaks + b * p.c);
    if (task % 3 == 1) return column_means(p.mean + start, p.rows, p.d, real_count(p, b), mean);
    const float* by_token = p.parts ? p.by_token : p.variance;
    const int64_t parts = p.parts ? p.parts : p.d;
    for (int64_t t = b * p.n; t < (b + 1) * p.n; ++t)
      r.token_spread[t] = row_sum(by_token + t * parts, parts) / p.d;
    column_means(p.variance + start, p.rows, p.d, real_count(p, b), deviation);
    r.spread[b] = row_sum(deviation, p.d) / p.d;
    for (int64_t c = 0; c < p.d; ++c) deviation[c] = std::sqrt(deviation[c] + kVarianceFloor);
  });
}

// `peaks` and `unclaimed` are scratch of c floats.
inline void features_backward(const Problem& p, int64_t b, const float* upstream, float* grad,
                              float* peaks, float* unclaimed) {
  const float* features = p.features + b * p.m * p.c;
  column_peaks(features, p.m, p.c, peaks);
  for (int64_t c = 0; c < p.c; ++c)
    unclaimed[c] = upstream && peaks[c] > 0 ? upstream[b * p.c + c] : 0;
  for (int64_t t = 0; t < p.m; ++t)
    sweep(p.c, [&](Piece piece) BK_SWEEP {
      const Vec left = piece.of(unclaimed);
      const IVec wins = piece.of(features + t * p.c) == piece.of(peaks);
      piece.put(grad + (b * p.m + t) * p.c, wins ? left : Vec{});
      piece.put(unclaimed, wins ? Vec{} : left);
    });
}

inline void variance_backward(const Problem& p, int64_t b, const Results<const float>& u,
                              float* grad, float* row) {
  const float count = real_count(p, b), shared = u.spread ? u.spread[b] / p.d : 0;
  column_means(p.variance + b * p.n * p.d, p.n, p.d, count, row);
  for (int64_t c = 0; c < p.d; ++c) {
    const float of_deviation = u.moments ? u.moments[(2 * b + 1) * p.d + c] : 0;
    row[c] = (shared + of_deviation / (2 * std::sqrt(row[c] + kVarianceFloor))) / count;
  }
  for (int64_t t = b * p.n; t < (b + 1) * p.n; ++t) {
    const float own = u.token_spread ? u.token_spread[t] / p.d : 0;
    sweep(p.d, [&](Piece piece) BK_SWEEP { piece.put(grad + t * p.d, piece.of(row) + own); });
  }
}

inline void mean_backward(const Problem& p, int64_t b, const float* upstream, float* grad,
                          float* row) {
  const float count = real_count(p, b);
  for (int64_t c = 0; c < p.d; ++c) row[c] = upstream ? upstream[2 * b * p.d + c] / count : 0;
  for (int64_t t = b * p.n; t < (b + 1) * p.n; ++t) std::copy_n(row, p.d, grad + t * p.d);
}

inline void backward(const Problem& p, const Results<const float>& u, const Gradients& g,
                     int threads) {
  const int64_t width = scratch_stride(std::max(p.c, p.d));
  const Buffer<float> rows(team_size(threads, 3 * p.batch) * 2 * width);
  parallel_for(3 * p.batch, threads, [&](int64_t task, int thread) {
    const int64_t b = task / 3;
    float* row = rows + thread * 2 * width;
    if (task % 3 == 0 && g.features) features_backward(p, b, u.peaks, g.features, row, row + width);
    if (task % 3 == 1 && g.mean) mean_backward(p, b, u.moments, g.mean, row);
    if (task % 3 == 2 && g.variance) variance_backward(p, b, u, g.variance, row);
  });
}

const Kernels kernels{forward, backward};

}  // namespace bk::BK_ISA
