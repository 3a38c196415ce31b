// Scores of bf16 inputs by AVX512-BF16's dot product, which takes two terms a lane.
#pragma once

#include "head.h"

namespace bk::BK_ISA {

// Each lane of a and b holds two bf16 numbers. Adds their two products to the sum.
BK_INLINE void add_pair_products(Vec& sum, UVec a, UVec b) {
#if defined(BK_AVX512)
  // The intrinsic needs another target. Being volatile keeps this behind the check of the CPU.
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  // What the instruction does, for the C++ tests' 16-lane baseline. Subnormal numbers count as 0.
  const auto flushed = [](UVec x) { return bit_cast<Vec>((x & 255u << 23) != 0 ? x : UVec{}); };
  sum = flushed(bit_cast<UVec>(sum + flushed(a >> 16 << 16) * flushed(b >> 16 << 16)));
  sum = flushed(bit_cast<UVec>(sum + flushed(a << 16) * flushed(b << 16)));
#endif
}

class Bf16Scores {
 public:
  explicit Bf16Scores(const Head& head)
      : head_(head),
        p_(head.p),
        enabled_(kLanes == 16 && suits(p_)),
        pairs_(enabled_ ? ceil_div(p_.d, 2) : 0),
        keys_(round_up(p_.n, kRows) * pairs_),
        columns_(pairs_ * kTile) {}

  explicit operator bool() const { return kLanes == 16 && enabled_; }

  // Packs a tile's queries, and the head's keys if they are new.
  void pack(const int32_t* tokens) {
    for (int i = 0; i < kTile; ++i) pack_row(p_.query, tokens[i], columns_ + i, kTile);
    const int64_t index = head_.b * p_.heads + head_.h;
    if (std::exchange(packed_head_, index) == index) return;
    for (int64_t j = 0; j < head_.count; ++j)
      pack_row(p_.key, head_.token_of[j], keys_ + j * pairs_, 1);
    std::fill(keys_ + head_.count * pairs_, keys_ + round_up(head_.count, kRows) * pairs_, 0);
  }

  // scores[j][i] = scale key_j . query_i, for the keys from `begin`, a multiple of 8, to `end`.
  void multiply(int64_t begin, int64_t end, float scale, float* scores) const {
    for (int64_t j = begin; j < end; j += kRows) {
      Vec sum[kRows][kTileVectors] = {};
      for (int64_t c = 0; c < pairs_; ++c)
        BK_UNROLL for (int r = 0; r < kRows; ++r)
          BK_UNROLL for (int v = 0; v < kTileVectors; ++v)
            add_pair_products(sum[r][v], bit_cast<UVec>(IVec{} + keys_[(j + r) * pairs_ + c]),
                              bit_cast<UVec>(load(columns_ + c * kTile + v * kLanes)));
      BK_UNROLL for (int r = 0; r < kRows; ++r)
        BK_UNROLL for (int v = 0; v < kTileVectors; ++v)
          if (j + r < end) store(scores + (j + r) * kTile + v * kLanes, sum[r][v] * scale);
    }
  }

 private:
  static constexpr int kRows = 8;

  static bool suits(const Problem& p) {
#if defined(BK_AVX512)
    // AMD's CPUs issue it as often as a multiply-add. On Intel's it is not known to gain.
    if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_is("amd")) return false;
#endif
    // The scale comes last, so the sums before it must neither overflow nor underflow.
    return p.query.dtype == Dtype::bf16 && std::abs(std::log2(std::abs(p.scale))) < 20;
  }

  void pack_row(const View& view, int64_t token, int32_t* out, int64_t out_step) const {
    const uint16_t* row = view.as<uint16_t>() + view.at(head_.b, head_.h, token);
    const int64_t step = view.stride[3], whole = p_.d / 2;
    for (int64_t c = 0; c < whole; ++c)
      out[c * out_step] = row[2 * c * step] | uint32_t{row[(2 * c + 1) * step]} << 16;
    if (whole < pairs_) out[whole * out_step] = row[2 * whole * step];
  }

  const Head& head_;
  const Problem& p_;
  const bool enabled_;
  const int64_t pairs_;  // in a row
  int64_t packed_head_ = -1;
  Buffer<int32_t> keys_;     // [key][pair]
  Buffer<int32_t> columns_;  // [pair][query]
};

}  // namespace bk::BK_ISA
