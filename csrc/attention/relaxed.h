// The straight-through gradient to the permutations, one block of ranks at a time.
//
// A pass weights the pair (i, l) by 1 + w[slot_l - slot_i]. With A the derivative in that factor,
// putting token i in token j's slot has the derivative
//
//   sum_l A[query i, key l] w[slot_l - slot_j] + A[query l, key i] w[slot_j - slot_l]
//
// over the tokens l of the block that are near j.
#pragma once

#include "tile.h"

namespace bk::BK_ISA {

// A block's "members" are numbered by rank % N. The derivative is linear in A, so blocks whose
// members lie alike add up their A and share the rest. In a layer, all full blocks lie alike.
class RelaxedBlock {
 public:
  int64_t size = 0;      // the members, up to the last that is there
  Buffer<int32_t> keys;  // [member], in whole vectors: the dummy key where there is no token

  explicit RelaxedBlock(const Head& head)
      : keys(round_up(std::min(head.p.block, head.p.n), kLanes)),
        head_(head),
        p_(head.p),
        pitch_(round_up(std::min(p_.block, p_.n), kLanes)),
        token_of_rank_(p_.n),
        member_in_slot_(p_.n + head.band),
        terms_(2 * head.band),
        capped_(head.band),
        by_query_(p_.passes * pitch_ * pitch_),
        by_key_(pitch_ * pitch_),
        row_(pitch_) {
    std::fill_n(&member_in_slot_[0], p_.n + head.band, -1);
    fill(by_query_, p_.passes * pitch_ * pitch_);
    slots_.reserve(p_.passes * pitch_);
    new_slots_.reserve(p_.passes * pitch_);
  }

  // -1 for a token in no block.
  int64_t rank(int64_t token) const {
    return p_.block ? p_.ranks.as<int64_t>()[p_.ranks.at(head_.b, token)] : -1;
  }

  // -1 for a rank that no token has.
  int32_t token_of_rank(int64_t rank) const { return token_of_rank_[rank]; }

  // The head's share is added to `sums`, which is (k, N, N) with j before i.
  void start_head(float* sums) {
    sums_ = sums;
    first_rank_ = -1;
    std::fill_n(&token_of_rank_[0], p_.n, -1);
    for (int64_t token = 0; token < p_.n; ++token)
      if (rank(token) >= 0) token_of_rank_[rank(token)] = token;
    for (int64_t r = 0; p_.block && r < head_.band; ++r)
      capped_[r] = std::expm1(std::min(head_.bias[r], p_.log_cap));
  }

  // Makes the block that starts at this rank the current one. It must hold a token.
  void enter(int64_t first_rank) {
    if (first_rank == first_rank_) return;
    first_rank_ = first_rank;
    const int32_t* tokens = token_of_rank_ + first_rank;
    int64_t count = std::min(p_.block, p_.n - first_rank);
    while (tokens[count - 1] < 0) --count;
    for (int64_t l = 0; l < round_up(count, kLanes); ++l)
      keys[l] = l < count && tokens[l] >= 0 ? head_.key_of[tokens[l]] : head_.count;
    find_slots(tokens, count);
    if (new_slots_ == slots_) return;
    flush();
    slots_.swap(new_slots_);
    size = count;
  }

  // A in pass m, for one token as the query and every member as the key. Callers add to it.
  float* derivatives(int64_t m, int64_t token) const {
    return by_query_ + (m * pitch_ + rank(token) - first_rank_) * pitch_;
  }

  // Turns the A that was added up into the derivative. Call this at the end of a head.
  void flush() {
    const int64_t padded = round_up(size, kLanes);
    for (int64_t m = 0; size && m < p_.passes; ++m) {
      float* by_query = by_query_ + m * pitch_ * pitch_;
      const int32_t* slots = &slots_[m * size];
      transpose(by_query, pitch_, padded, padded, by_key_, pitch_);
      for (int64_t l = 0; l < size; ++l)
        if (slots[l] >= 0) member_in_slot_[head_.radius + slots[l]] = l;
      for (int64_t j = 0; j < size; ++j) {
        if (slots[j] < 0) continue;
        combine(list_terms(by_query, slots[j]), 0, padded);
        float* out = sums_ + (m * p_.block + j) * p_.block;
        for (int64_t i = 0; i < size; ++i) out[i] += row_[i];
      }
      for (int64_t l = 0; l < size; ++l)
        if (slots[l] >= 0) member_in_slot_[head_.radius + slots[l]] = -1;
      fill(by_query, size * pitch_);
    }
    size = 0;
    slots_.clear();
  }

 private:
  struct Term {
    float factor;
    const float* row;
  };

  void find_slots(const int32_t* tokens, int64_t count) {
    new_slots_.resize(p_.passes * count);
    for (int64_t m = 0; m < p_.passes; ++m) {
      int32_t lowest = p_.n;
      for (int64_t l = 0; l < count; ++l)
        if (tokens[l] >= 0) lowest = std::min(lowest, head_.slot(m, tokens[l]));
      for (int64_t l = 0; l < count; ++l)
        new_slots_[m * count + l] = tokens[l] < 0 ? -1 : head_.slot(m, tokens[l]) - lowest;
    }
  }

  int64_t list_terms(const float* by_query, int64_t slot) {
    const int32_t* near = member_in_slot_ + slot;
    int64_t count = 0;
    for (int64_t r = 0; r < head_.band; ++r) {
      if (near[r] < 0) continue;
      terms_[count++] = {capped_[r], by_key_ + near[r] * pitch_};
      terms_[count++] = {capped_[head_.band - 1 - r], by_query + near[r] * pitch_};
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
  int64_t first_rank_ = -1;
  float* sums_ = nullptr;
  Buffer<int32_t> token_of_rank_;
  std::vector<int32_t> slots_, new_slots_;  // [pass][member], from the block's lowest; or -1
  Buffer<int32_t> member_in_slot_;          // [radius + slot], or -1
  Buffer<Term> terms_;
  Buffer<float> capped_;    // [band]: w
  Buffer<float> by_query_;  // A as [pass][query][key]
  Buffer<float> by_key_;    // one pass of A as [key][query]
  Buffer<float> row_;
};

}  // namespace bk::BK_ISA
