// The straight-through gradient to the permutations, within one block of ranks.
//
// A pass weights the pair (i, l) by 1 + w[slot_l - slot_i]. With A the derivative in that factor,
// putting token i in token j's slot has the derivative
//
//   sum_l A[query i, key l] w[slot_l - slot_j] + A[query l, key i] w[slot_j - slot_l]
//
// over the tokens l of the block that are near j. That is linear in A, so blocks whose tokens lie
// alike, under one bias, can add up their A first.
#pragma once

#include "head.h"

namespace bk::BK_ISA {

// A block's "members" are numbered by rank % N.
class RelaxedSum {
 public:
  // For blocks of up to `largest` members.
  RelaxedSum(const Head& head, int64_t largest)
      : head_(head),
        p_(head.p),
        pitch_(round_up(largest, kLanes)),
        member_in_slot_(p_.n + head.band),
        terms_(2 * head.band),
        capped_(head.band),
        by_query_(p_.passes * pitch_ * pitch_),
        by_key_(pitch_ * pitch_),
        row_(pitch_) {
    std::fill_n(&member_in_slot_[0], p_.n + head.band, -1);
    fill(by_query_, p_.passes * pitch_ * pitch_);
    slots_.reserve(p_.passes * largest);
  }

  // Prepares for a block of the current head. `slots` is [pass][member], counted from the block's
  // lowest slot, with -1 where no token is. What cannot be shared with it is flushed into `out`.
  void expect(const std::vector<int32_t>& slots, float* out) {
    if (head_.h == h_ && slots == slots_) return;
    flush(out);
    h_ = head_.h;
    slots_ = slots;
    for (int64_t r = 0; r < head_.band; ++r)
      capped_[r] = std::expm1(std::min(head_.bias[r], p_.log_cap));
  }

  // A in pass m, for one member as the query and every member as the key. Callers add to it.
  float* derivatives(int64_t m, int64_t member) const {
    return by_query_ + (m * pitch_ + member) * pitch_;
  }

  // Adds the derivative to `out`, which is (k, N, N) with j before i, and starts afresh.
  void flush(float* out) {
    const int64_t size = slots_.size() / p_.passes, padded = round_up(size, kLanes);
    for (int64_t m = 0; size && m < p_.passes; ++m) {
      const int32_t* slots = &slots_[m * size];
      transpose(derivatives(m, 0), pitch_, padded, padded, by_key_, pitch_);
      for (int64_t l = 0; l < size; ++l)
        if (slots[l] >= 0) member_in_slot_[head_.radius + slots[l]] = l;
      for (int64_t j = 0; j < size; ++j) {
        if (slots[j] < 0) continue;
        combine(list_terms(m, slots[j]), 0, padded);
        float* sums = out + (m * p_.block + j) * p_.block;
        for (int64_t i = 0; i < size; ++i) sums[i] += row_[i];
      }
      for (int64_t l = 0; l < size; ++l)
        if (slots[l] >= 0) member_in_slot_[head_.radius + slots[l]] = -1;
      fill(derivatives(m, 0), size * pitch_);
    }
    slots_.clear();
  }

 private:
  struct Term {
    float factor;
    const float* row;
  };

  int64_t list_terms(int64_t m, int64_t slot) {
    const int32_t* near = member_in_slot_ + slot;
    int64_t count = 0;
    for (int64_t r = 0; r < head_.band; ++r) {
      if (near[r] < 0) continue;
      terms_[count++] = {capped_[r], by_key_ + near[r] * pitch_};
      terms_[count++] = {capped_[head_.band - 1 - r], derivatives(m, near[r])};
    }
    return count;
  }

  // row_ = the sum of the terms, over the columns from `col` to `end`.
  template <int Vectors = 8>
  void combine(int64_t count, int64_t col, int64_t end) {
    for (; col + Vectors * kLanes <= end; col += Vectors * kLanes) {
      Vec sum[Vectors] = {};
      for (const Term* term = terms_; term < terms_ + count; ++term)
        BK_UNROLL for (int v = 0; v < Vectors; ++v)
          sum[v] += term->factor * load(term->row + col + v * kLanes);
      BK_UNROLL for (int v = 0; v < Vectors; ++v) store(row_ + col + v * kLanes, sum[v]);
    }
    if constexpr (Vectors > 1)
      if (col < end) combine<Vectors / 2>(count, col, end);
  }

  const Head& head_;
  const Problem& p_;
  const int64_t pitch_;
  int64_t h_ = -1;
  std::vector<int32_t> slots_;
  Buffer<int32_t> member_in_slot_;  // [radius + slot], or -1
  Buffer<Term> terms_;
  Buffer<float> capped_;    // [band]: w
  Buffer<float> by_query_;  // A as [pass][query][key]
  Buffer<float> by_key_;    // one pass of A as [key][query]
  Buffer<float> row_;
};

}  // namespace bk::BK_ISA
