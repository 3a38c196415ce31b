// Divides the heads into tasks, with the longest first, so that threads finish together.
#pragma once

#include "head.h"

namespace bk::BK_ISA {

// Some of one head's queries: every `parts`-th chunk of them, from chunk `part` on. Taking turns
// balances causal work.
struct Share {
  static constexpr int64_t kChunk = 64;
  int64_t head, part, parts;

  // Calls visit(start) for each of the share's tiles, among `count` queries.
  template <class Visit>
  BK_INLINE void for_tiles(int64_t count, const Visit& visit) const {
    for (int64_t start = part * kChunk; start < count; start = after(start)) visit(start);
  }

  // Where the next tile starts.
  int64_t after(int64_t start) const {
    return start + kTile + ((start + kTile) % kChunk ? 0 : (parts - 1) * kChunk);
  }
};

// Every head, the costliest first. One with a large part of the work is cut into shares that each
// have at least 1 / `wanted` of it, and about `fewest` queries or more. So at most `wanted` shares
// belong to heads that are cut, and those come first.
inline std::vector<Share> cut_into_shares(const Problem& p, int64_t wanted, int64_t fewest) {
  struct Sample {
    int64_t index, parts;
    double cost;
  };
  std::vector<Sample> samples(p.batch);
  double total = 0;
  for (int64_t b = 0; b < p.batch; ++b) {
    int64_t queries = p.n, keys = p.n;
    for (int64_t token = 0; (p.query_mask || p.mask) && token < p.n; ++token) {
      queries -= !is_query(p, b, token);
      keys -= p.mask && p.mask.stride[2] == 0 && additive_mask(p, b, 0, 0, token) == -kInf;
    }
    samples[b] = {b, queries / fewest, (queries + 1.) * (keys + 1.)};
    total += samples[b].cost * p.heads;
  }
  for (Sample& s : samples)
    s.parts = std::max<int64_t>(1, std::min<int64_t>(s.parts, s.cost * wanted / total));
  std::sort(samples.begin(), samples.end(), [](const Sample& a, const Sample& b) {
    if ((a.parts > 1) != (b.parts > 1)) return a.parts > 1;
    return a.cost != b.cost ? a.cost > b.cost : a.index < b.index;
  });

  std::vector<Share> shares;
  for (const Sample& s : samples)
    for (int64_t h = 0; h < p.heads; ++h)
      for (int64_t part = 0; part < s.parts; ++part)
        shares.push_back({s.index * p.heads + h, part, s.parts});
  return shares;
}

// Like parallel_for, but tasks are sure to start in order, which OpenMP does not promise.
template <class Body>
void parallel_in_order(int64_t tasks, int threads, const Body& body) {
  std::atomic<int64_t> next{0};
  parallel_for(tasks, threads, [&](int64_t, int thread) {
    [[maybe_unused]] FlushSubnormals flush;
    body(next++, thread);
  });
}

}  // namespace bk::BK_ISA
