// Rows of fp32, bf16 or fp16, with any stride, to and from contiguous fp32.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

BK_INLINE float from_bf16(uint16_t x) { return bit_cast<float>(uint32_t{x} << 16); }

BK_INLINE uint16_t to_bf16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

BK_INLINE float from_f16(uint16_t x) {
  const uint32_t magnitude = x & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  const uint32_t is_subnormal = -uint32_t{magnitude < 0x400};  // a mask, so that loops vectorise
  return bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                         (x & 0x8000u) << 16);
}

BK_INLINE uint16_t to_f16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffffu;
  // One unit in the last place of 0.5 is fp16's smallest subnormal, so the sum does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t is_subnormal = -uint32_t{magnitude < (113u << 23)};
  const uint32_t half = (subnormal & is_subnormal) | (std::min(normal, 0x7c00u) & ~is_subnormal);
  return half | (magnitude > 0x7f800000u ? 0x200u : 0u) | (bits >> 16 & 0x8000u);
}

template <class To, class From, class Convert>
BK_INLINE void convert_row(const From* from, int64_t from_step, To* to, int64_t to_step,
                           int64_t count, Convert convert) {
  if (from_step == 1 && to_step == 1)
    for (int64_t c = 0; c < count; ++c) to[c] = convert(from[c]);
  else
    for (int64_t c = 0; c < count; ++c) to[c * to_step] = convert(from[c * from_step]);
}

inline void copy_row(const float* from, int64_t from_step, float* to, int64_t to_step,
                     int64_t count) {
  int64_t c = 0;
  if (from_step == 1 && to_step == 1)
    for (; c + kLanes <= count; c += kLanes) store(to + c, load(from + c));
  for (; c < count; ++c) to[c * to_step] = from[c * from_step];
}

// row[c] = view[offset + c * step]
inline void load_row(const View& view, int64_t offset, int64_t step, int64_t count, float* row) {
  if (view.dtype == Dtype::f32) copy_row(view.as<float>() + offset, step, row, 1, count);
  else if (view.dtype == Dtype::bf16)
    convert_row(view.as<uint16_t>() + offset, step, row, 1, count, from_bf16);
  else convert_row(view.as<uint16_t>() + offset, step, row, 1, count, from_f16);
}

// view[offset + c * step] = row[c]
inline void store_row(const View& view, int64_t offset, int64_t step, int64_t count,
                      const float* row) {
  if (view.dtype == Dtype::f32) copy_row(row, 1, view.as<float>() + offset, step, count);
  else if (view.dtype == Dtype::bf16)
    convert_row(row, 1, view.as<uint16_t>() + offset, step, count, to_bf16);
  else convert_row(row, 1, view.as<uint16_t>() + offset, step, count, to_f16);
}

}  // namespace bk::BK_ISA
