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

// The tokens of the current block are its "members", numbered in the order of their ranks.
class RelaxedBlock {
 public:
  int64_t size = 0;
  Buffer<int32_t> tokens, keys;  // [member]

  explicit RelaxedBlock(const Head& head)
      : tokens(std::min(head.p.block, head.p.n)),
        keys(std::min(head.p.block, head.p.n)),
        head_(head),
        p_(head.p),
        pitch_(round_up(std::min(p_.block, p_.n), kTile)),
        token_of_rank_(p_.n),
        index_(pitch_),
        member_in_slot_(p_.n + head.band),
        terms_(2 * head.band),
        capped_(head.band),
        by_key_(p_.passes * pitch_ * pitch_),
        by_query_(pitch_ * pitch_),
        row_(pitch_) {
    std::fill_n(&member_in_slot_[0], p_.n + head.band, -1);
    fill(by_key_, p_.passes * pitch_ * pitch_);
  }

  // Reads the head's ranks, and lists the tokens that have none. Returns their number.
  int64_t start_head(int32_t* unranked) {
    int64_t count = 0;
    std::fill_n(&token_of_rank_[0], p_.n, -1);
    for (int64_t token = 0; token < p_.n; ++token) {
      const int64_t rank = p_.ranks.as<int64_t>()[p_.ranks.at(head_.b, token)];
      (rank < 0 ? unranked[count++] : token_of_rank_[rank]) = token;
    }
    for (int64_t r = 0; r < head_.band; ++r)
      capped_[r] = std::expm1(std::min(head_.bias[r], p_.log_cap));
    return count;
  }

  void start_block(int64_t first_rank) {
    size = 0;
    for (int64_t rank = first_rank; rank < std::min(first_rank + p_.block, p_.n); ++rank) {
      if (token_of_rank_[rank] < 0) continue;
      tokens[size] = token_of_rank_[rank];
      keys[size] = head_.key_of[tokens[size]];
      index_[size++] = rank - first_rank;
    }
  }

  // A in pass m, for one member as the key and every member as the query.
  float* derivatives(int64_t m, int64_t member) const {
    return by_key_ + (m * pitch_ + member) * pitch_;
  }

  // Adds the block's share to `sums`, which is (k, N, N) with j before i.
  void finish_block(float* sums) {
    const int64_t padded = round_up(size, kTile);
    for (int64_t m = 0; m < p_.passes; ++m) {
      transpose(derivatives(m, 0), pitch_, padded, padded, by_query_, pitch_);
      for (int64_t l = 0; l < size; ++l) member_in_slot_[head_.radius + slot(m, l)] = l;
      for (int64_t j = 0; j < size; ++j) {
        combine(list_terms(m, j), 0, padded);
        float* out = sums + (m * p_.block + index_[j]) * p_.block;
        if (index_[size - 1] == size - 1)
          for (int64_t i = 0; i < size; ++i) out[i] += row_[i];
        else
          for (int64_t i = 0; i < size; ++i) out[index_[i]] += row_[i];
      }
      for (int64_t l = 0; l < size; ++l) member_in_slot_[head_.radius + slot(m, l)] = -1;
    }
  }

 private:
  struct Term {
    float factor;
    const float* row;
  };

  int64_t slot(int64_t m, int64_t member) const { return head_.slot(m, tokens[member]); }

  int64_t list_terms(int64_t m, int64_t j) {
    const int32_t* near = member_in_slot_ + slot(m, j);
    int64_t count = 0;
    for (int64_t r = 0; r < head_.band; ++r) {
      if (near[r] < 0) continue;
      terms_[count++] = {capped_[r], derivatives(m, near[r])};
      terms_[count++] = {capped_[head_.band - 1 - r], by_query_ + near[r] * pitch_};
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
    if constexpr (Vectors > kTileVectors)
      if (col < end) combine<Vectors / 2>(count, col, end);
  }

  const Head& head_;
  const Problem& p_;
  const int64_t pitch_;
  Buffer<int32_t> token_of_rank_;
  Buffer<int32_t> index_;           // [member]: rank % N
  Buffer<int32_t> member_in_slot_;  // [radius + slot], or -1
  Buffer<Term> terms_;
  Buffer<float> capped_;    // [band]: w
  Buffer<float> by_key_;    // A as [pass][key][query]
  Buffer<float> by_query_;  // one pass of A as [query][key]
  Buffer<float> row_;
};

}  // namespace bk::BK_ISA
