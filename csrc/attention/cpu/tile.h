// The position-free attention weights of a tile of queries, which all k passes share.
#pragma once

#include "bf16_scores.h"
#include "dropout.h"
#include "lookahead.h"
#include "softmax.h"

namespace bk::BK_ISA {

// Matrices are [key][query], so that softmax needs no sums across lanes. Whole rows are kept,
// since a pass's near keys can be anywhere; that is still linear in n.
struct Tile {
  const Head& head;
  const Problem& p;

  int size = 0;       // the queries in use; the other lanes repeat the last
  int lanes = 0;      // the same in whole vectors. Results for later ones are not to be read
  int64_t limit = 0;  // keys from here on are masked for every query, and their weights are zero
  int32_t tokens[kTile];
  Buffer<float> queries;  // [query][width], scaled
  Buffer<float> scores;   // with the mask, without the bias. Call find_scores() first
  Buffer<float> weights;  // exp(score), times a factor for each query that keeps them in range
  float* kept;            // the weights after dropout, where a dropped one is -0
  float total[kTile];
  mutable Lookahead ahead;

  explicit Tile(const Head& owner)
      : head(owner),
        p(owner.p),
        queries(kTile * head.width),
        scores((p.n + 1) * kTile),
        weights((p.dropout_threshold ? 2 : 1) * (p.n + 1) * kTile),
        kept(weights + (p.dropout_threshold ? (p.n + 1) * kTile : 0)),
        ahead(p),
        columns_(head.width * kTile),
        bf16_scores_(head),
        written_(p.n + 1) {}

  // Computes the tile for up to kTile of the `remaining` query tokens.
  BK_NOINLINE void compute(const int32_t* query_tokens, int64_t remaining) {
    size = std::min<int64_t>(remaining, kTile);
    lanes = round_up(size, kLanes);
    for (int i = 0; i < kTile; ++i) tokens[i] = query_tokens[std::min(i, size - 1)];
    head.rows(p.query).read(tokens, kTile, queries, p.scale);
    find_limit();
    has_scores_ = false;
    if (!weigh_unshifted()) {
      find_scores();
      weigh_shifted(scores, limit, weights, top_, total);
    }
    if (p.dropout_threshold) drop(head, tokens, limit, weights, kept);
  }

  BK_NOINLINE void find_scores() {
    if (std::exchange(has_scores_, true)) return;
    multiply(head.keys, limit, queries, Store{scores, kTile});
    if (head.has_key_mask) add_key_mask();
    if (!head.mask_is_per_key) add_pair_mask();
    hide_future(scores, 0, limit, -kInf);
  }

  // Finds left[j] . right[i], for `count` rows like the keys and kTile rows like the queries.
  // The latter come kLanes at a time, `vector_step` rows apart.
  template <class Finish>
  void multiply(const float* left, int64_t count, const float* right, const Finish& finish,
                int64_t vector_step = kLanes) const {
    set_columns(right, vector_step);
    multiply_columns(left, 0, count, finish);
  }

  // out[i] = the sum over keys j of matrix[j][i] by_key[j]
  void sum_over_keys(const float* matrix, const float* by_key, float* out) const {
    gemm(lanes, head.width, limit, {matrix, 1, kTile}, by_key, out);
  }

  // by_key[j] += the sum over queries i of matrix[j][i] by_query[i]
  void sum_over_queries(const float* matrix, const float* by_query, float* by_key) const {
    gemm(limit, head.width, size, {matrix, kTile, 1}, by_query, by_key, true);
  }

  // Whether query i's bias may be applied to its weights, rather than to its scores.
  bool weights_suffice(int i) const {
    // Beside a score this large (a mask of the lowest float) the definition rounds the bias away.
    constexpr float kAbsorbs = 1 << 24;
    return !head.bias_overflows && std::abs(top_[i]) < kAbsorbs;
  }

  float dropout_factor(int64_t key, int i) const {
    return p.dropout_threshold && std::signbit(kept[key * kTile + i]) ? 0.f : p.dropout_scale;
  }

 private:
  void set_columns(const float* rows, int64_t vector_step) const {
    for (int v = 0; v < kTileVectors; ++v)
      to_columns(rows + v * vector_step * head.width, head.width, columns_ + v * kLanes, kTile);
  }

  template <class Finish>
  void multiply_columns(const float* left, int64_t begin, int64_t end, Finish finish) const {
    for (int i = 0; i < kTile; i += 2 * kLanes)
      gemm_strip<2>(begin, end, i, {left, head.width, 1}, {columns_, kTile}, p.d,
                    Fetching<Finish>{finish, &ahead});
  }

  void find_limit() {
    limit = shown_to_all_ = head.count;
    if (p.causal) {
      const auto [first, last] = std::minmax_element(tokens, tokens + size);
      shown_to_all_ = keys_up_to(*first);
      limit = keys_up_to(*last);
    }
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

  // Exponentiates each run of scores while it is in the nearest cache. Returns false, with nothing
  // done, if a score could be too large.
  bool weigh_unshifted() {
    if (head.has_key_mask || !head.mask_is_per_key || head.bias_overflows) return false;
    set_columns(queries, kLanes);
    if (!to_bounded_exponents(columns_, p.d, head.longest_key)) return false;
    if (bf16_scores_) bf16_scores_.pack(tokens);
    fill(top_, kTile);
    fill(total, kTile);
    for (int64_t start = 0; start < limit; start += kRun) {
      const int64_t end = std::min(start + kRun, limit);
      if (bf16_scores_) bf16_scores_.multiply(start, end, p.scale * kLog2e, weights);
      else multiply_columns(head.keys, start, end, Store{weights, kTile});
      weigh_bounded(weights + start * kTile, end - start, end > shown_to_all_ ? nullptr : total);
      if (end <= shown_to_all_) continue;
      hide_future(weights, start, end, 0);
      add_totals(weights + start * kTile, end - start, total);
    }
    bring_into_range(weights, limit, total);
    return true;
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

  void hide_future(float* matrix, int64_t begin, int64_t end, float hidden) {
    for (int64_t j = std::max(begin, shown_to_all_); j < end; ++j)
      for (int i = 0; i < kTile; i += kLanes) {
        float* x = matrix + j * kTile + i;
        store(x, load(tokens + i) < head.token_of[j] ? splat(hidden) : load(x));
      }
  }

  Buffer<float> columns_;     // [width][query]
  Bf16Scores bf16_scores_;
  int64_t written_;           // weights of keys from here on are already zero
  int64_t shown_to_all_ = 0;  // causality hides no key before this one
  bool has_scores_ = false;
  float top_[kTile];  // what was subtracted from each query's scores
};

}  // namespace bk::BK_ISA
