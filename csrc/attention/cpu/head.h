// One head of one sample, packed for its tiles of queries.
#pragma once

#include "common/philox.h"
#include "gemm.h"
#include "token_rows.h"

namespace bk::BK_ISA {

inline bool is_query(const Problem& p, int64_t b, int64_t token) {
  return !p.query_mask || p.query_mask.as<uint8_t>()[p.query_mask.at(b, token)];
}

// Whether all samples have the same keys in the same slots.
inline bool samples_lie_alike(const Problem& p) { return !p.mask && p.positions.stride[1] == 0; }

// The mask between two tokens.
inline float additive_mask(const Problem& p, int64_t b, int64_t h, int64_t query, int64_t key) {
  const int64_t at = p.mask.at(b, h, query, key);
  switch (p.mask.dtype) {
    case Dtype::boolean: return p.mask.as<uint8_t>()[at] ? 0.f : -kInf;
    case Dtype::bf16: return from_bf16(p.mask.as<uint16_t>()[at]);
    case Dtype::f16: return from_f16(p.mask.as<uint16_t>()[at]);
    default: return p.mask.as<float>()[at];
  }
}

// A "key" is an index into the tokens that some query attends to; padding is left out, so it
// costs nothing and may hold NaN. Key `count` is a dummy of zeros, for every slot without a key.
struct Head {
  static constexpr int64_t kRowsAhead = 8;            // for what lookahead.h has not fetched
  static constexpr int64_t kMargin = 2 * kLanes + 24;  // zeros on each side of `extra`

  struct Reach {
    int32_t first, end;
  };

  const Problem& p;
  const int64_t width;   // d, rounded up to whole vectors
  const int64_t radius;  // R, less the offsets that n tokens cannot reach
  const int64_t band;    // 2 radius + 1
  const bool mask_is_per_key;

  int64_t b = -1, h = -1, count = 0;
  int64_t arrangement = 0;  // changes whenever the keys or their slots may have
  Buffer<int32_t> token_of, key_of;
  Buffer<float> keys, values;  // [key][width]
  float longest_key = 0;       // squared; NaN if any is
  Buffer<float> key_mask;      // [key], additive
  bool has_key_mask = false;
  Buffer<float> tables;
  float *bias, *factor, *extra;  // [band]: the bias, and exp and expm1 of it
  bool bias_overflows = false;
  Buffer<int32_t> key_words;  // [key], for dropout

  explicit Head(const Problem& problem)
      : p(problem),
        width(round_up(p.d, kLanes)),
        radius(std::min(p.radius, p.n - 1)),
        band(2 * radius + 1),
        mask_is_per_key(p.mask.stride[2] == 0),
        token_of(p.n),
        key_of(p.n),
        keys((p.n + 1) * width),
        values((p.n + 1) * width),
        key_mask(p.n),
        tables(3 * round_up(band, kLanes) + 2 * kMargin),
        bias(tables),
        factor(bias + round_up(band, kLanes)),
        extra(factor + round_up(band, kLanes) + kMargin),
        key_words(p.dropout_threshold ? p.n : 0),
        slots_(p.passes * p.n),
        key_in_slot_(p.passes * (p.n + band + kLanes)),
        reach_(p.n),
        bounds_(p.n) {
    fill(tables, 3 * round_up(band, kLanes) + 2 * kMargin);
  }

  // Selects head `index` of the B * H.
  BK_NOINLINE void select(int64_t index) {
    if (index == b * p.heads + h) return;
    const bool first = b < 0, same_sample = b == index / p.heads;
    const bool same_keys = !p.mask || (same_sample && p.mask.stride[1] == 0);
    b = index / p.heads;
    h = index % p.heads;
    if (first || !same_keys) find_keys();
    if (first || !same_keys || !(same_sample || p.positions.stride[1] == 0)) invert_positions();
    pack();
    read_bias();
    if (p.dropout_threshold) draw_key_words();
  }

  // The odd random word of each token as a query (side 0), or as a key (side 1).
  BK_INLINE UVec dropout_words(UVec tokens, int side) const {
    UVec words[1][4] = {
        {tokens, UVec{}, UVec{} + static_cast<uint32_t>(h), UVec{} + static_cast<uint32_t>(b)}};
    philox(words, p.dropout_key[0], p.dropout_key[1]);
    return words[0][side] | 1;
  }

  int32_t slot(int64_t m, int64_t token) const { return slots_[m * p.n + token]; }

  // The `band` keys around a token in pass m, in the order of the bias.
  const int32_t* near(int64_t m, int64_t token) const {
    return keys_by_slot(m) + slot(m, token) - radius;
  }

  // The dummy key lies on both sides, for `radius` slots and at the end for a vector more.
  int32_t* keys_by_slot(int64_t m) const {
    return key_in_slot_ + m * (p.n + band + kLanes) + radius;
  }

  // A run that holds a token's near keys in every pass. It is tight where the orders are local.
  Reach reach(int64_t token) const { return reach_[token]; }

  float mask(int64_t query, int64_t key) const { return additive_mask(p, b, h, query, key); }

  // This head's rows in a (B, H, n, d) view, and in pass m of a (k, B, H, n, d) one.
  TokenRows rows(const View& view) const { return {view, view.at(b, h), 2, p.d}; }
  TokenRows rows(const View& view, int64_t m) const { return {view, view.at(m, b, h), 3, p.d}; }

  float* zeros() const { return values + count * width; }

 private:
  // Up to this bias, a weight that underflowed without it is negligible with it too.
  static constexpr float kLargestSplitBias = 30;

  bool is_attended(int64_t token) const {
    const int64_t first = mask_is_per_key ? p.n - 1 : p.causal ? token : 0;
    for (int64_t query = p.n - 1; query >= first; --query)
      if (mask(query, token) != -kInf) return true;
    return false;
  }

  void find_keys() {
    count = 0;
    has_key_mask = false;
    for (int64_t token = 0; token < p.n; ++token)
      if (!p.mask || is_attended(token)) token_of[count++] = token;
    std::fill_n(&key_of[0], p.n, count);
    for (int64_t j = 0; j < count; ++j) key_of[token_of[j]] = j;
    for (int64_t j = 0; p.mask && mask_is_per_key && j < count; ++j) {
      key_mask[j] = mask(0, token_of[j]);
      has_key_mask |= key_mask[j] != 0;
    }
  }

  void pack() {
    const TokenRows of_keys = rows(p.key), of_values = rows(p.value);
    const int64_t step = width;
    uint32_t highest = 0;  // as bits, among which NaN is above every length
    for (int64_t j = 0; j < count; ++j) {
      if (j + kRowsAhead < count) {
        of_keys.prefetch(token_of[j + kRowsAhead]);
        of_values.prefetch(token_of[j + kRowsAhead]);
      }
      float* key = keys + j * step;
      of_keys.read(token_of[j], key);
      of_values.read(token_of[j], values + j * step);
      highest = std::max(highest, bit_cast<uint32_t>(dot(key, key, step)));
    }
    fill(zeros(), width);
    longest_key = bit_cast<float>(highest);
  }

  void draw_key_words() {
    for (int64_t j = 0; j < count; j += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, count - j);
      UVec tokens{};
      for (int lane = 0; lane < lanes; ++lane) tokens[lane] = token_of[j + lane];
      const UVec words = dropout_words(tokens, 1);
      for (int lane = 0; lane < lanes; ++lane) key_words[j + lane] = words[lane];
    }
  }

  void invert_positions() {
    ++arrangement;
    std::fill_n(&reach_[0], p.n, Reach{static_cast<int32_t>(count), 0});
    for (int64_t m = 0; m < p.passes; ++m) {
      const int64_t* positions = p.positions.as<int64_t>() + p.positions.at(m, b);
      int32_t* in_slot = keys_by_slot(m);
      std::fill_n(in_slot - radius, radius, count);
      std::fill_n(in_slot + p.n, radius + kLanes, count);
      for (int64_t token = 0; token < p.n; ++token) {
        const int64_t position = positions[token * p.positions.stride[2]];
        slots_[m * p.n + token] = position;
        in_slot[position] = key_of[token];
      }
      widen_reach(m);
    }
  }

  // By the highest key up to a band's last slot, and the lowest from its first slot on.
  void widen_reach(int64_t m) {
    const int32_t *in_slot = keys_by_slot(m), dummy = count;
    const int64_t n = p.n, r = radius;
    Reach *bounds = bounds_, *reach = reach_, seen{dummy, 0};
    for (int64_t up = 0, down = n - 1; up < n; ++up, --down) {
      bounds[up].end = seen.end = std::max(seen.end, in_slot[up] == dummy ? 0 : in_slot[up] + 1);
      bounds[down].first = seen.first = std::min(seen.first, in_slot[down]);
    }
    for (int64_t token = 0; token < n; ++token) {
      const int64_t own = slot(m, token);
      reach[token] = {std::min(reach[token].first, bounds[std::max<int64_t>(own - r, 0)].first),
                      std::max(reach[token].end, bounds[std::min(own + r, n - 1)].end)};
    }
  }

  void read_bias() {
    bias_overflows = false;
    for (int64_t r = 0; r < band; ++r) {
      bias[r] = p.bias.as<float>()[p.bias.at(h, p.radius - radius + r)];
      bias_overflows |= !(bias[r] <= kLargestSplitBias);
    }
    for (int64_t r = 0; r < band; r += kLanes) {  // past the band, this leaves `extra` at zero
      store(factor + r, exp(min(load(bias + r), splat(kLargestSplitBias))));
      store(extra + r, load(factor + r) - 1);
    }
  }

  Buffer<int32_t> slots_;        // [pass][token]
  Buffer<int32_t> key_in_slot_;  // [pass][radius + slot]
  Buffer<Reach> reach_, bounds_;  // [token] and [slot]
};

}  // namespace bk::BK_ISA
