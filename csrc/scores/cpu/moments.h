// A batch's moments, and the state that includes them.
#pragma once

#include "distances.h"

namespace bk::BK_ISA {

inline bool all_finite(const float* x, int64_t count) {
  Vec zeros{};  // or NaN
  sweep(count, [&](Piece piece) BK_SWEEP { zeros += piece.of(x) * 0.f; });
  return reduce_sum(zeros) == 0;
}

// One row from each of kMostRows equal runs, at a place that varies.
inline Stream picked(const Stream& rows) {
  Stream few{rows.data, rows.d, {}};
  for (int64_t run = 0; run < kMostRows; ++run) {
    const int64_t first = run * rows.size() / kMostRows, end = (run + 1) * rows.size() / kMostRows;
    const int64_t rank = first + run * 40503 % 65536 * (end - first) / 65536;
    if (end > first) few.index.push_back(rows.index[rank]);
  }
  return few;
}

inline void set_level(const std::vector<float>& logs, float* level) {
  if (logs.empty()) return;
  const double mean = std::accumulate(logs.begin(), logs.end(), 0.0) / logs.size();
  double squares = 0;
  for (const float log : logs) squares += (log - mean) * (log - mean);
  level[0] = logs.size(), level[1] = mean, level[2] = squares / logs.size();
}

inline void set_covariance(const Stream& rows, const float* mean, float* out, int threads) {
  const int64_t d = rows.d, stride = scratch_stride(d), blocks = ceil_div(d, kBlockRows);
  const Buffer<float> centred(rows.size() * stride);
  for (int64_t i = 0; i < rows.size(); ++i) centre(rows.row(i), mean, d, centred + i * stride);
  Packed right(rows.size(), d);
  right.set_rows(rows.size(), [&](int64_t i) { return centred + i * stride; });
  const Buffer<float> products = scratch(team_size(threads, blocks) * kBlockRows * stride);
  parallel_for(blocks, threads, [&](int64_t block, int thread) {
    const int64_t first = block * kBlockRows, count = std::min(kBlockRows, d - first);
    float* to = products + thread * kBlockRows * stride;
    Lookahead none;
    const auto channel = [&](int64_t r) { return centred + first + r; };
    multiply(count, channel, stride, right, to, stride, false, none);
    const float share = 1.f / rows.size();
    for (int64_t r = 0; r < count; ++r)
      for (int64_t c = 0; c < d; ++c) out[(first + r) * d + c] = to[r * stride + c] * share;
  });
}

inline void batch_moments(const Problem& p, float* flat, int threads) {
  const Moments<const float> state{p.state, p.d};
  const Moments<float> out{flat, p.d};
  std::fill_n(flat, out.batch_size(), 0.f);
  const Streams streams(p, threads);
  if (!streams[0].size()) return;
  for (int64_t i = 0; i < streams[0].size(); ++i)
    if (!all_finite(streams[0].row(i), p.d)) return;
  const auto distances = log_distances(streams, state, threads);
  for (int s = 0; s < 2; ++s) {
    const Stream rows = picked(streams[s]);
    *out.count(s) = streams[s].size();
    mean_row(rows, 0, rows.size(), out.mean(s));
    set_covariance(rows, out.mean(s), out.covariance(s), threads);
    if (*state.count(s) > 0) set_level(distances[s], out.level(s));
    std::vector<float> logs;
    for (const int64_t at : streams[s].index)
      if (p.estimates[s] && p.estimates[s][at] > 0) logs.push_back(std::log(p.estimates[s][at]));
    set_level(logs, out.level(2 + s));
  }
  if (!all_finite(flat, out.batch_size())) std::fill_n(flat, out.batch_size(), 0.f);
}

// Adds a batch's count, mean and covariance to those that `count`, `mean` and `covariance` hold.
inline void merge(int64_t d, float* count, float* mean, float* covariance, float new_count,
                  const float* new_mean, const float* new_covariance) {
  if (!(new_count > 0)) return;
  *count = kDecay * *count + new_count;
  const float share = new_count / *count, rest = 1 - share;
  for (int64_t r = 0; r < d; ++r) {
    const float between = share * (new_mean[r] - mean[r]);
    sweep(d, [&](Piece p) BK_SWEEP {
      const Vec old = p.of(covariance + r * d) + between * (p.of(new_mean) - p.of(mean));
      p.put(covariance + r * d, rest * old + share * p.of(new_covariance + r * d));
    });
  }
  for (int64_t c = 0; c < d; ++c) mean[c] += share * (new_mean[c] - mean[c]);
}

// The inverse Cholesky factor, row by row: row i is channel i, less its regression on the earlier
// ones, over the deviation that is left. `rows` is zeroed scratch, with `stride` floats a row.
inline void whiten(int64_t d, const float* mean, const float* covariance, float* out, float* rows,
                   int64_t stride) {
  constexpr int kTogether = 4;  // earlier rows that share each load and store
  float variance = 0;
  for (int64_t c = 0; c < d; ++c) variance += covariance[c * d + c];
  const float ridge = kRidge * variance / d + kTiny * (dot(mean, mean, d) / d + kTiny);
  float *column = rows + round_up(d, kTogether) * stride, *sum = column + stride;
  for (int64_t i = 0; i < d; ++i) {
    std::copy_n(covariance + i * d, i, column);
    std::fill_n(sum, stride, 0.f);
    float explained = 0;
    for (int64_t j = 0; j < i; j += kTogether) {
      const float* earlier = rows + j * stride;
      Vec dots[kTogether] = {};
      for (int64_t c = 0; c < j + kTogether; c += kLanes)
        BK_UNROLL for (int r = 0; r < kTogether; ++r)
          dots[r] += load(earlier + r * stride + c) * load(column + c);
      float weights[kTogether];
      BK_UNROLL for (int r = 0; r < kTogether; ++r) {
        weights[r] = reduce_sum(dots[r]);
        explained += weights[r] * weights[r];
      }
      for (int64_t c = 0; c < j + kTogether; c += kLanes) {
        Vec x = load(sum + c);
        BK_UNROLL for (int r = 0; r < kTogether; ++r)
          x -= weights[r] * load(earlier + r * stride + c);
        store(sum + c, x);
      }
    }
    sum[i] = 1;
    // What is left is at least the ridge, whatever rounding says.
    const float scale = 1 / std::sqrt(std::max(covariance[i * d + i] - explained, 0.f) + ridge);
    for (int64_t c = 0; c <= i; ++c) rows[i * stride + c] = scale * sum[c];
    std::copy_n(rows + i * stride, d, out + i * d);
  }
}

inline void merged_moments(int64_t d, const float* state, const float* moments, float* flat,
                           int threads) {
  const Moments<const float> batch{moments, d};
  const Moments<float> out{flat, d};
  std::copy_n(state, out.state_size(), flat);
  if (!(*batch.count(0) > 0)) return;
  for (int index = 0; index < 4; ++index) {
    const float* from = batch.level(index);
    float* to = out.level(index);
    merge(1, to, to + 1, to + 2, from[0], from + 1, from + 2);
  }
  const auto share = [&](int s) {
    return *batch.count(s) / (kDecay * *out.count(s) + *batch.count(s));
  };
  *out.stale() += std::max(share(0), share(1));
  const bool renews = *out.stale() > kMostStale;
  if (renews) *out.stale() = 0;
  const int64_t stride = scratch_stride(d), size = renews ? (d + 6) * stride : 0;
  const Buffer<float> rows = scratch(2 * size);
  parallel_for(2, threads, [&](int64_t s, int) {
    const FlushSubnormals flush;
    merge(d, out.count(s), out.mean(s), out.covariance(s), *batch.count(s), batch.mean(s),
          batch.covariance(s));
    if (!renews) return;
    whiten(d, out.mean(s), out.covariance(s), out.whitening(s), rows + s * size, stride);
  });
  if (!all_finite(flat, out.state_size())) std::copy_n(state, out.state_size(), flat);
}

}  // namespace bk::BK_ISA
