// The position-free attention weights of a tile of queries, which all k passes share.
#pragma once

#include "common/philox.h"
#include "head.h"

namespace bk::BK_ISA {

constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
constexpr int kTile = kTileVectors * kLanes;

// Matrices are [key][query], so that softmax needs no sums across lanes. Whole rows are kept,
// since a pass's near keys can be anywhere; that is still linear in n.
struct Tile {
  const Head& head;
  const Problem& p;

  int size = 0;       // the queries in use; the other lanes repeat the last
  int64_t limit = 0;  // keys from here on are masked for every query, and their weights are zero
  int32_t tokens[kTile];
  Buffer<float> queries;  // [query][width], scaled
  Buffer<float> scores;   // with the mask, without the bias
  Buffer<float> weights;  // exp(score - top)
  float* kept;            // the weights after dropout, where a dropped one is -0
  float top[kTile], total[kTile];

  explicit Tile(const Head& owner)
      : head(owner),
        p(owner.p),
        queries(kTile * head.width),
        scores((p.n + 1) * kTile),
        weights((p.dropout_threshold ? 2 : 1) * (p.n + 1) * kTile),
        kept(weights + (p.dropout_threshold ? (p.n + 1) * kTile : 0)),
        columns_(head.width * kTile),
        written_(p.n + 1) {}

  // Computes the tile for up to kTile of the `remaining` query tokens.
  void compute(const int32_t* query_tokens, int64_t remaining) {
    size = std::min<int64_t>(remaining, kTile);
    for (int i = 0; i < kTile; ++i) {
      tokens[i] = query_tokens[std::min(i, size - 1)];
      float* row = queries + i * head.width;
      head.read(p.query, p.query.at(head.b, head.h, tokens[i]), 3, row);
      scale_row(row, p.scale, row, head.width);
    }
    find_limit();
    multiply(head.keys, limit, queries, scores);
    if (head.has_key_mask) add_key_mask();
    if (!head.mask_is_per_key) add_pair_mask();
    if (p.causal) hide_future();
    exponentiate();
    if (p.dropout_threshold) drop();
  }

  // out[j][i] = left[j] . right[i], for `count` rows on the left and kTile on the right.
  void multiply(const float* left, int64_t count, const float* right, float* out) const {
    transpose(right, head.width, kTile, head.width, columns_, kTile);
    gemm(count, kTile, p.d, {left, head.width, 1}, columns_, out);
  }

  float dropout_factor(int64_t key, int i) const {
    return p.dropout_threshold && std::signbit(kept[key * kTile + i]) ? 0.f : p.dropout_scale;
  }

 private:
  void find_limit() {
    limit = head.count;
    if (p.causal) limit = keys_up_to(*std::max_element(tokens, tokens + size));
    if (written_ > limit) {
      fill(weights + limit * kTile, (written_ - limit) * kTile);
      fill(kept + limit * kTile, (written_ - limit) * kTile);
    }
    written_ = limit;
  }

  int64_t keys_up_to(int32_t token) const {
    const int32_t* first = head.token_of;
    return std::upper_bound(first, first + head.count, token) - first;
  }

  void add_key_mask() {
    for (int64_t j = 0; j < limit; ++j)
      for (float* s = scores + j * kTile; s < scores + (j + 1) * kTile; s += kLanes)
        store(s, load(s) + head.key_mask[j]);
  }

  void add_pair_mask() {
    for (int i = 0; i < size; ++i)
      for (int64_t j = 0; j < limit; ++j)
        scores[j * kTile + i] += head.mask(tokens[i], head.token_of[j]);
  }

  void hide_future() {
    for (int64_t j = keys_up_to(*std::min_element(tokens, tokens + size)); j < limit; ++j)
      for (int i = 0; i < kTile; i += kLanes) {
        float* s = scores + j * kTile + i;
        store(s, load(tokens + i) < head.token_of[j] ? splat(-kInf) : load(s));
      }
  }

  // Four vectors at a time, which may be two keys: the row after the last is masked.
  BK_NOINLINE void exponentiate() {
    constexpr int kStep = 4;
    constexpr int64_t kRun = 64 * kTile;  // short partial sums keep the rounding error down
    const float* s = scores;
    float* e = weights;
    const int64_t end = limit * kTile;
    fill(scores + end, kTile, -kInf);

    Vec tops[kStep], shift[kTileVectors], sum[kTileVectors] = {};
    BK_UNROLL for (int v = 0; v < kStep; ++v) tops[v] = splat(-kInf);
    for (int64_t at = 0; at < end; at += kStep * kLanes)
      BK_UNROLL for (int v = 0; v < kStep; ++v) tops[v] = max(load(s + at + v * kLanes), tops[v]);
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec highest = max(tops[v], tops[(v + kTileVectors) % kStep]);
      shift[v] = highest == -kInf ? Vec{} : highest;
      store(top + v * kLanes, shift[v]);
    }

    for (int64_t start = 0; start < end; start += kRun) {
      Vec part[kTileVectors] = {};
      for (int64_t at = start; at < std::min(start + kRun, end); at += kStep * kLanes) {
        Vec x[kStep];
        BK_UNROLL for (int v = 0; v < kStep; ++v)
          x[v] = load(s + at + v * kLanes) - shift[v % kTileVectors];
        exp_in_place(x);
        BK_UNROLL for (int v = 0; v < kStep; ++v) {
          store(e + at + v * kLanes, x[v]);
          part[v % kTileVectors] += x[v];
        }
      }
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) sum[v] += part[v];
    }
    fill(e + end, kTile);
    BK_UNROLL for (int v = 0; v < kTileVectors; ++v) store(total + v * kLanes, sum[v]);
  }

  // Tokens (i, j) take half-word j % 8, low half first, of the counter (i, j / 8, h, b).
  void drop() {
    const int32_t threshold = p.dropout_threshold;
    const Vec scale = splat(p.dropout_scale);
    for (int64_t j = 0; j < limit;) {
      const int32_t group = head.token_of[j] / 8;
      UVec words[kTileVectors][4];
      BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        words[v][0] = bit_cast<UVec>(load(tokens + v * kLanes));
        words[v][1] = UVec{} + static_cast<uint32_t>(group);
        words[v][2] = UVec{} + static_cast<uint32_t>(head.h);
        words[v][3] = UVec{} + static_cast<uint32_t>(head.b);
      }
      philox(words, p.dropout_key[0], p.dropout_key[1]);
      for (; j < limit && head.token_of[j] / 8 == group; ++j) {
        const int half = head.token_of[j] & 7;
        BK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const IVec bits = bit_cast<IVec>(words[v][half / 2] >> (half % 2 * 16) & 0xffffu);
          const int64_t at = j * kTile + v * kLanes;
          store(kept + at, bits < threshold ? splat(-0.f) : load(weights + at) * scale);
        }
      }
    }
  }

  Buffer<float> columns_;  // [width][query]
  int64_t written_;        // weights of keys from here on are already zero
};

}  // namespace bk::BK_ISA
