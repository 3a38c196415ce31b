// The block of ranks that the backward pass is in, for the gradient to the permutations.
#pragma once

#include "relaxed_sum.h"

namespace bk::BK_ISA {

class RelaxedBlock {
 public:
  int64_t size = 0;      // the members, up to the last that is there
  Buffer<int32_t> keys;  // [member], in whole vectors: the dummy key where there is no token

  explicit RelaxedBlock(const Head& head)
      : keys(round_up(std::min(head.p.block, head.p.n), kLanes)),
        head_(head),
        p_(head.p),
        token_of_rank_(p_.n),
        full_(head, p_.block <= p_.n ? p_.block : 0),
        short_(head, std::min(p_.block, p_.n)) {
    slots_.reserve(p_.passes * std::min(p_.block, p_.n));
  }

  // -1 for a token in no block.
  int64_t rank(int64_t token) const {
    return p_.block ? p_.ranks.as<int64_t>()[p_.ranks.at(head_.b, token)] : -1;
  }

  // -1 for a rank that no token has.
  int32_t token_of_rank(int64_t rank) const { return token_of_rank_[rank]; }

  // A task's heads add to `out`, which is (k, N, N) with j before i.
  void start_task(float* out) { out_ = out; }

  void start_head() {
    first_rank_ = -1;
    std::fill_n(&token_of_rank_[0], p_.n, -1);
    for (int64_t token = 0; token < p_.n; ++token)
      if (rank(token) >= 0) token_of_rank_[rank(token)] = token;
  }

  // Makes the block that starts at this rank the current one. It must hold a token.
  BK_NOINLINE void enter(int64_t first_rank) {
    if (first_rank == first_rank_) return;
    first_rank_ = first_rank;
    const int32_t* tokens = token_of_rank_ + first_rank;
    size = std::min(p_.block, p_.n - first_rank);
    while (tokens[size - 1] < 0) --size;
    for (int64_t l = 0; l < round_up(size, kLanes); ++l)
      keys[l] = l < size && tokens[l] >= 0 ? head_.key_of[tokens[l]] : head_.count;
    find_slots(tokens);
    sum_ = size == p_.block ? &full_ : &short_;
    sum_->expect(slots_, out_);
  }

  // A in pass m, for one token as the query and every member as the key. Callers add to it.
  float* derivatives(int64_t m, int64_t token) const {
    return sum_->derivatives(m, rank(token) - first_rank_);
  }

  void finish_task() {
    full_.flush(out_);
    short_.flush(out_);
  }

 private:
  void find_slots(const int32_t* tokens) {
    slots_.resize(p_.passes * size);
    for (int64_t m = 0; m < p_.passes; ++m) {
      int32_t lowest = p_.n;
      for (int64_t l = 0; l < size; ++l)
        if (tokens[l] >= 0) lowest = std::min(lowest, head_.slot(m, tokens[l]));
      for (int64_t l = 0; l < size; ++l)
        slots_[m * size + l] = tokens[l] < 0 ? -1 : head_.slot(m, tokens[l]) - lowest;
    }
  }

  const Head& head_;
  const Problem& p_;
  int64_t first_rank_ = -1;
  float* out_ = nullptr;
  Buffer<int32_t> token_of_rank_;
  std::vector<int32_t> slots_;
  // In a layer all full blocks lie alike, in every sample, so a short one must not displace them.
  RelaxedSum full_, short_;
  RelaxedSum* sum_ = nullptr;
};

}  // namespace bk::BK_ISA
