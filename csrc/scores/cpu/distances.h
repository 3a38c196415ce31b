// A batch's two streams of rows, and their Mahalanobis distances.
#pragma once

#include "common/sweep.h"
#include "linear/cpu/product.h"

namespace bk::BK_ISA {

// The real rows of a (..., d) array.
struct Stream {
  const float* row(int64_t i) const { return data + index[i] * d; }
  int64_t size() const { return index.size(); }

  const float* data;
  int64_t d;
  std::vector<int64_t> index;
};

// The mean of rows first...end-1. It sums differences, so that a large mean does no harm.
inline void mean_row(const Stream& rows, int64_t first, int64_t end, float* to) {
  const float* origin = rows.row(first);
  std::fill_n(to, rows.d, 0.f);
  for (int64_t run = first; run < end; run += 16)
    sweep(rows.d, [&](Piece piece) BK_SWEEP {
      Vec sum{};
      for (int64_t i = run; i < std::min(end, run + 16); ++i)
        sum += piece.of(rows.row(i)) - piece.of(origin);
      piece.add(to, sum);
    });
  for (int64_t c = 0; c < rows.d; ++c) to[c] = origin[c] + to[c] / (end - first);
}

class Streams {
 public:
  Streams(const Problem& p, int threads)
      : means_(p.batch * p.d), streams_{{means_, p.d, {}}, {p.tokens, p.d, {}}} {
    auto &samples = streams_[0].index, &tokens = streams_[1].index;
    tokens.reserve(p.batch * p.n);
    for (int64_t b = 0; b < p.batch; ++b) {
      for (int64_t row = b * p.n; row < (b + 1) * p.n; ++row)
        if (!p.mask || p.mask[row]) tokens.push_back(row);
      if (streams_[1].size() > starts.back()) samples.push_back(b), starts.push_back(tokens.size());
    }
    parallel_for(samples.size(), threads, [&](int64_t i, int) {
      mean_row(streams_[1], starts[i], starts[i + 1], means_ + samples[i] * p.d);
    });
  }

  const Stream& operator[](int stream) const { return streams_[stream]; }

  std::vector<int64_t> starts{0};  // of each real sample's tokens, and their end

 private:
  Buffer<float> means_;
  Stream streams_[2];
};

BK_INLINE void centre(const float* row, const float* mean, int64_t d, float* to) {
  sweep(d, [&](Piece piece) BK_SWEEP { piece.put(to, piece.of(row) - piece.of(mean)); });
}

BK_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum{};
  sweep(count, [&](Piece piece) BK_SWEEP { sum += piece.of(a) * piece.of(b); });
  return reduce_sum(sum);
}

// The transpose of a lower triangular matrix, in strips that end where their zeros begin.
class Triangle {
 public:
  Triangle(const float* lower, int64_t d, int threads)
      : d_(d), strips_(ceil_div(d, kStrip)), data_(start(strips_)) {
    parallel_for(strips_, d < 256 ? 1 : threads, [&](int64_t s, int) {
      const float* corner = lower + s * kStrip * d;
      const int64_t whole = (s + 1) * kStrip <= d ? terms(s) : 0;
      float* to = data_ + start(s);
      transpose(corner, d, kStrip, whole, to, kStrip);
      for (int64_t t = whole; t < terms(s); ++t)
        for (int64_t c = 0; c < kStrip; ++c)
          to[t * kStrip + c] = s * kStrip + c < d ? corner[c * d + t] : 0;
    });
  }

  // The squared lengths of the products with the first `count` of kBlockRows rows.
  void squares(const float* const* rows, int64_t count, float* out) const {
    Vec sums[kBlockRows] = {};
    float tile[kTileRows * kStrip];
    for (int64_t s = 0; s < strips_; ++s)
      for (int64_t first = 0; first < count; first += kTileRows) {
        multiply_tile(rows + first, 0, 1, data_ + start(s), terms(s), tile, kStrip, false);
        BK_UNROLL for (int r = 0; r < kTileRows; ++r)
          BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            const Vec x = load(tile + r * kStrip + v * kLanes);
            sums[first + r] += x * x;
          }
      }
    for (int64_t r = 0; r < count; ++r) out[r] = reduce_sum(sums[r]);
  }

 private:
  static int64_t start(int64_t strip) { return strip * (strip + 1) / 2 * kStrip * kStrip; }
  int64_t terms(int64_t strip) const { return std::min(d_, (strip + 1) * kStrip); }

  const int64_t d_, strips_;
  Buffer<float> data_;
};

// For each row, |whitening (row - mean)|² / d.
inline std::vector<float> distances(const Stream& rows, Moments<const float> state, int stream,
                                    int threads) {
  constexpr int64_t kChunkRows = 8 * kBlockRows;
  const int64_t d = rows.d, stride = scratch_stride(d), chunks = ceil_div(rows.size(), kChunkRows);
  const Triangle whitening(state.whitening(stream), d, threads);
  const Buffer<float> blocks = scratch(team_size(threads, chunks) * kBlockRows * stride);
  const float* mean = state.mean(stream);
  std::vector<float> found(rows.size());
  parallel_for(chunks, threads, [&](int64_t chunk, int thread) {
    float* centred[kBlockRows];
    for (int r = 0; r < kBlockRows; ++r) centred[r] = blocks + (thread * kBlockRows + r) * stride;
    const int64_t end = std::min(rows.size(), (chunk + 1) * kChunkRows);
    for (int64_t first = chunk * kChunkRows; first < end; first += kBlockRows) {
      const int64_t count = std::min(kBlockRows, end - first);
      for (int64_t r = 0; r < count; ++r) centre(rows.row(first + r), mean, d, centred[r]);
      whitening.squares(centred, count, &found[first]);
      for (int64_t i = first; i < first + count; ++i) found[i] /= d;
    }
  });
  return found;
}

// Of the real samples, and of the real tokens.
inline std::array<std::vector<float>, 2> log_distances(const Streams& streams,
                                                       Moments<const float> state, int threads) {
  std::array found{distances(streams[0], state, 0, threads),
                   distances(streams[1], state, 1, threads)};
  const auto to_log = [](float x) {
    return std::log(std::min(x + kTiny, std::numeric_limits<float>::max()));
  };
  parallel_for(streams[0].size(), threads, [&](int64_t i, int) {
    float* first = found[1].data() + streams.starts[i];
    float* end = found[1].data() + streams.starts[i + 1];
    const float average = std::accumulate(first, end, 0.0) / (end - first);
    found[0][i] = to_log(average + kMeanTokenWeight * found[0][i]);
    std::transform(first, end, first, to_log);
  });
  return found;
}

}  // namespace bk::BK_ISA
