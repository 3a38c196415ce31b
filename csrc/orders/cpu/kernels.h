// Each pass orders the ranks 0...n-1 once. Each sample then keeps the ranks that it has.
#pragma once

#include "assignment/cpu/solver.h"
#include "matchings.h"
#include "noise.h"

namespace bk::BK_ISA {

// One thread's scratch memory, for the order of one pass.
class Sorter {
 public:
  explicit Sorter(const Problem& p) : p_(p), keyed_(p.block ? p.block : p.n) {}

  // Lists the n ranks by slot. Ties keep the order of the ranks.
  void order(int64_t m, int32_t* by_slot) {
    const int64_t size = keyed_.size();
    for (int32_t rank = 0; rank < size; ++rank) keyed_[rank] = {0, rank};
    if (p_.slots) read_slots(m);
    else jitter(m);
    std::sort(keyed_.begin(), keyed_.end());
    for (int64_t first = 0; first < p_.n; first += size)
      for (const auto& [key, rank] : keyed_)
        if (first + rank < p_.n) *by_slot++ = first + rank;
  }

 private:
  void read_slots(int64_t m) {
    for (auto& [key, rank] : keyed_)
      key = std::clamp<int64_t>(p_.slots[m * p_.block + rank], 0, p_.block - 1);
  }

  void jitter(int64_t m) {
    const uint32_t of_pass = fixed_word(p_.key[0], m);
    UVec fresh[1][4] = {};
    for (auto& [key, rank] : keyed_) {
      if (!p_.fixed && rank % (4 * kLanes) == 0) fresh_words(p_.key, m, rank, fresh);
      const uint32_t word =
          p_.fixed ? fixed_word(of_pass, rank) : fresh[0][rank % 4][rank / 4 % kLanes];
      const double noise = normal_quantile(uniform(word));
      key = std::isinf(p_.spread) ? noise : rank + p_.spread * noise;
    }
  }

  const Problem& p_;
  std::vector<std::pair<double, int32_t>> keyed_;
};

// The real tokens keep the relative order of their ranks, and padding follows them.
inline void place(const int32_t* by_slot, const int64_t* ranks, int64_t length, int64_t n,
                  int32_t* slot_of_rank, int64_t* positions) {
  for (int64_t slot = 0, taken = 0; taken < length; ++slot) {
    slot_of_rank[by_slot[slot]] = taken;
    taken += by_slot[slot] < length;
  }
  for (int64_t i = 0, spare = length; i < n; ++i)
    positions[i] = ranks[i] < 0 ? spare++ : slot_of_rank[ranks[i]];
}

// The (passes, block) slots. Logits that have no matching leave the ranks in order.
inline std::vector<int64_t> match(const Problem& p, int threads) {
  std::vector<int64_t> slots(p.passes * p.block);
  std::vector<std::unique_ptr<Solver<float>>> solvers(team_size(threads, p.passes));
  for (auto& solver : solvers) solver.reset(new Solver<float>(p.block, p.block));
  parallel_for(p.passes, threads, [&](int64_t m, int thread) {
    Solver<float>& solver = *solvers[thread];
    const uint32_t of_pass = fixed_word(p.key[0], m);
    const float unit = p.spread;
    for (int64_t i = 0; i < p.block; ++i) {
      const float* logits = p.logits + (m * p.block + i) * p.block;
      float* costs = solver.row(i);
      fixed_gumbels(fixed_word(of_pass, i), p.block, costs);
      for (int64_t j = 0; j < p.block; ++j) costs[j] = -(unit * logits[j] + costs[j]);
      std::fill(costs + p.block, costs + solver.width(), kInf);
    }
    if (!solver.solve()) return;
    for (int64_t i = 0; i < p.block; ++i) slots[m * p.block + i] = solver.column_of(i);
  });
  return slots;
}

inline void draw(const Problem& given, int64_t* positions, int64_t* ranks, int threads) {
  constexpr int64_t kFewestShared = 4096;  // positions; fewer do not repay waking the threads
  static thread_local Matchings known;
  Problem p = given;
  std::vector<int64_t> matched;
  if (p.logits && !(p.slots = known.find(p))) {
    matched = match(p, threads);
    known.keep(p, matched);
    p.slots = matched.data();
  }
  if (p.passes * p.batch * p.n < kFewestShared) threads = 1;

  std::vector<int64_t> lengths(p.batch);
  for (int64_t b = 0; b < p.batch; ++b)
    for (int64_t at = b * p.n; at < (b + 1) * p.n; ++at)
      ranks[at] = !p.mask || p.mask[at] ? lengths[b]++ : -1;

  std::vector<Sorter> sorters;
  for (int thread = 0; thread < team_size(threads, p.passes); ++thread) sorters.emplace_back(p);
  const Buffer<int32_t> memory(sorters.size() * 2 * p.n);
  parallel_for(p.passes, threads, [&](int64_t m, int thread) {
    int32_t *by_slot = memory + thread * 2 * p.n, *slot_of_rank = by_slot + p.n;
    sorters[thread].order(m, by_slot);
    for (int64_t b = 0; b < p.batch; ++b)
      place(by_slot, ranks + b * p.n, lengths[b], p.n, slot_of_rank,
            positions + (m * p.batch + b) * p.n);
  });
}

const Kernels kernels{draw};

}  // namespace bk::BK_ISA
