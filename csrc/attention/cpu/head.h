// One head of one sample, packed for its tiles of queries.
#pragma once

#include "common/convert.h"
#include "common/philox.h"
#include "gemm.h"

namespace bk::BK_ISA {

inline bool is_query(const Problem& p, int64_t b, int64_t token) {
  return !p.query_mask || p.query_mask.as<uint8_t>()[p.query_mask.at(b, token)];
}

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
  // A layer's heads are interleaved, and the hardware does not foresee rows so far apart.
  static constexpr int64_t kRowsAhead = 8;

  const Problem& p;
  const int64_t width;   // d, rounded up to whole vectors
  const int64_t radius;  // R, less the offsets that n tokens cannot reach
  const int64_t band;    // 2 radius + 1
  const bool mask_is_per_key;

  int64_t b = -1, h = -1, count = 0;
  Buffer<int32_t> token_of, key_of;
  Buffer<float> keys, values;  // [key][width]
  float longest_key = 0;       // squared; NaN if any is
  Buffer<float> key_mask;      // [key], additive
  bool has_key_mask = false;
  Buffer<float> bias, factor, extra;  // [band]: the bias, and exp and expm1 of it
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
        bias(band),
        factor(band),
        extra(band),
        key_words(p.dropout_threshold ? p.n : 0),
        slots_(p.passes * p.n),
        key_in_slot_(p.passes * (p.n + band)) {}

  // Selects head `index` of the B * H.
  BK_NOINLINE void select(int64_t index) {
    if (index == b * p.heads + h) return;
    b = index / p.heads;
    h = index % p.heads;
    find_keys();
    for (int64_t j = 0; j < count; ++j) {
      const int64_t ahead = token_of[std::min(j + kRowsAhead, count - 1)];
      prefetch(p.key, p.key.at(b, h, ahead));
      prefetch(p.value, p.value.at(b, h, ahead));
      read(p.key, p.key.at(b, h, token_of[j]), 3, keys + j * width);
      read(p.value, p.value.at(b, h, token_of[j]), 3, values + j * width);
    }
    fill(values + count * width, width);
    find_longest_key();
    invert_positions();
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
    return key_in_slot_ + m * (p.n + band) + slot(m, token);
  }

  float mask(int64_t query, int64_t key) const { return additive_mask(p, b, h, query, key); }

  // Reads the d numbers along `axis` into a row of `width`.
  BK_INLINE void read(const View& view, int64_t offset, int axis, float* row,
                      float scale = 1) const {
    if (is_plain(view, axis)) scale_row(row, scale, view.as<float>() + offset, width);
    else convert_from(view, offset, axis, row, scale);
  }

  BK_INLINE void write(const View& view, int64_t offset, int axis, const float* row) const {
    if (is_plain(view, axis)) scale_row(view.as<float>() + offset, 1, row, width);
    else convert_to(view, offset, axis, row);
  }

  void write_zeros(const View& view, int64_t offset, int axis) const {
    write(view, offset, axis, values + count * width);
  }

  // Starts fetching d numbers. Inlined, since GCC drops a call that only prefetches.
  BK_INLINE void prefetch(const View& view, int64_t offset) const {
    const int64_t bytes = view.dtype == Dtype::f32 ? 4 : 2;
    const char* row = view.as<char>() + offset * bytes;
    for (int64_t at = 0; at < p.d * bytes; at += 64) __builtin_prefetch(row + at);
  }

 private:
  // Up to this bias, a weight that underflowed without it is negligible with it too.
  static constexpr float kLargestSplitBias = 30;

  bool is_plain(const View& view, int axis) const {
    return view.dtype == Dtype::f32 && view.stride[axis] == 1 && width == p.d;
  }

  BK_NOINLINE void convert_from(const View& view, int64_t offset, int axis, float* row,
                                float scale) const {
    if (width > p.d) store(row + width - kLanes, Vec{});
    load_row(view, offset, view.stride[axis], p.d, row);
    if (scale != 1) scale_row(row, scale, row, width);
  }

  BK_NOINLINE void convert_to(const View& view, int64_t offset, int axis, const float* row) const {
    store_row(view, offset, view.stride[axis], p.d, row);
  }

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

  void find_longest_key() {
    uint32_t highest = 0;  // as bits, among which NaN is above every length
    for (const float* key = keys; key < keys + count * width; key += width)
      highest = std::max(highest, bit_cast<uint32_t>(dot(key, key, width)));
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
    for (int64_t m = 0; m < p.passes; ++m) {
      const int64_t* positions = p.positions.as<int64_t>() + p.positions.at(m, b);
      int32_t* in_slot = key_in_slot_ + m * (p.n + band) + radius;
      std::fill_n(in_slot - radius, radius, count);
      std::fill_n(in_slot + p.n, radius, count);
      for (int64_t token = 0; token < p.n; ++token) {
        const int64_t position = positions[token * p.positions.stride[2]];
        slots_[m * p.n + token] = position;
        in_slot[position] = key_of[token];
      }
    }
  }

  void read_bias() {
    bias_overflows = false;
    for (int64_t r = 0; r < band; ++r) {
      bias[r] = p.bias.as<float>()[p.bias.at(h, p.radius - radius + r)];
      bias_overflows |= !(bias[r] <= kLargestSplitBias);
      factor[r] = std::exp(std::min(kLargestSplitBias, bias[r]));
      extra[r] = std::expm1(std::min(kLargestSplitBias, bias[r]));
    }
  }

  Buffer<int32_t> slots_;        // [pass][token]
  Buffer<int32_t> key_in_slot_;  // [pass][radius + slot]
};

}  // namespace bk::BK_ISA
