// The forward pass. A tile's bits do not depend on the thread that computes it.
#pragma once

#include "moments.h"
#include "passes.h"
#include "pooled_sums.h"
#include "schedule.h"

namespace bk::BK_ISA {

// One thread's scratch memory.
class Forward {
 public:
  Forward(const Problem& p, const Outputs& outputs)
      : p_(p), outputs_(outputs), head_(p), tile_(head_), window_(tile_), direct_(tile_),
        totals_(tile_), passes_(tile_, window_, direct_, totals_),
        moments_(tile_, window_, totals_), sums_(tile_, outputs.sums), queries_(p.n),
        mean_(kTile * head_.width), variance_(kTile * head_.width) {}

  int64_t direct_rows() const { return direct_.rows_done; }

  // `next_head` is the one that this thread will take afterwards, or -1.
  void run(const Share& share, int64_t next_head) {
    head_.select(share.head);
    int64_t count = 0;
    for (int64_t token = 0; token < p_.n; ++token) {
      if (is_query(p_, head_.b, token)) queries_[count++] = token;
      else if (share.part == 0) write_zeros(token);
    }
    if (sums_ && share.part == 0) sums_.write_zeros(count);
    share.for_tiles(count, [&](int64_t start) {
      look_ahead(share, start, count, next_head);
      tile_.compute(queries_ + start, count - start);
      window_.compute();
      if (p_.reduce == Reduce::none) write_passes();
      else write_moments(start);
    });
  }

 private:
  // This tile's results, the next one's queries, and a part of the next head.
  void look_ahead(const Share& share, int64_t start, int64_t count, int64_t next_head) {
    Lookahead& ahead = tile_.ahead;
    ahead.clear();
    ahead.add(outputs_.out, 1, share.head, queries_[start], kTile);
    ahead.add(outputs_.var, 0, share.head, queries_[start], kTile);
    if (share.after(start) >= count) ahead.add(p_.query, 0, next_head, 0, kTile);
    else ahead.add(p_.query, 0, share.head, queries_[share.after(start)], kTile);
    if (!ahead.holds_a_head()) return;
    ahead.add(p_.key, 0, next_head, start, kTile);
    ahead.add(p_.value, 0, next_head, start, kTile);
  }

  void write_zeros(int64_t token) const {
    for (int64_t m = 0; m < (p_.reduce == Reduce::none ? p_.passes : 1); ++m)
      head_.rows(outputs_.out, m).write(token, head_.zeros());
    if (outputs_.var) head_.rows(outputs_.var).write(token, head_.zeros());
    if (sums_) sums_.of_token(token) = 0;
  }

  void write_passes() {
    passes_.compute();
    for (int64_t m = 0; m < p_.passes; ++m) {
      const TokenRows out = head_.rows(outputs_.out, m);
      for (int i = 0; i < tile_.size; ++i) out.write(tile_.tokens[i], passes_.row(m, i));
    }
  }

  void write_moments(int64_t start) {
    float scales[kTile];
    if (!moments_.compute(mean_, scales, p_.reduce == Reduce::mean ? nullptr : &variance_[0])) {
      passes_.compute();
      passes_.moments(mean_, variance_);
      fill(scales, kTile, 1);
    }
    if (sums_) sums_.write(start, mean_, scales, variance_);
    const TokenRows out = head_.rows(outputs_.out, 0), var = head_.rows(outputs_.var);
    for (int64_t i = 0, width = head_.width; i < tile_.size; ++i) {
      out.write(tile_.tokens[i], mean_ + i * width, scales[i]);
      if (outputs_.var) var.write(tile_.tokens[i], variance_ + i * width);
    }
  }

  const Problem& p_;
  const Outputs& outputs_;
  Head head_;
  Tile tile_;
  Window window_;
  DirectRow direct_;
  Totals totals_;
  Passes passes_;
  WindowMoments moments_;
  PooledSums sums_;
  Buffer<int32_t> queries_;
  Buffer<float> mean_, variance_;  // [query][width]
};

inline int64_t forward(const Problem& p, const Outputs& outputs, int threads) {
  // Heads are cut only where the threads could not otherwise be kept busy: each share packs anew.
  const auto shares = cut_into_shares(p, 8 * threads, Share::kChunk);
  const int64_t count = shares.size();
  const int64_t run = shares[0].parts > 1 ? 1 : std::clamp<int64_t>(count / (8 * threads), 1, 16);
  // A task is one head of several samples if those can share its windows, and else adjacent heads.
  const bool across = run > 1 && samples_lie_alike(p);
  const int64_t tasks = round_up(ceil_div(count, run), across ? p.heads : 1);
  std::vector<std::unique_ptr<Forward>> workers(team_size(threads, tasks));
  for (auto& worker : workers) worker.reset(new Forward(p, outputs));
  parallel_in_order(tasks, threads, [&](int64_t task, int thread) {
    const int64_t step = across ? tasks : 1, first = across ? task : task * run;
    const int64_t end = std::min(first + run * step, count);
    for (int64_t index = first; index < end; index += step)
      workers[thread]->run(shares[index], index + step < end ? shares[index + step].head : -1);
  });
  int64_t direct_rows = 0;
  for (const auto& worker : workers) direct_rows += worker->direct_rows();
  return direct_rows;
}

}  // namespace bk::BK_ISA
