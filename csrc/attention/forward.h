// The forward pass: tasks are runs of query tiles within one head.
#pragma once

#include "passes.h"

namespace bk::BK_ISA {

// One thread's scratch memory.
class Forward {
 public:
  Forward(const Problem& p, const Outputs& outputs)
      : p_(p), outputs_(outputs), head_(p), tile_(head_), direct_(tile_), totals_(tile_),
        passes_(tile_, direct_, totals_), queries_(p.n), mean_(kTile * head_.width),
        variance_(kTile * head_.width) {}

  int64_t direct_rows() const { return direct_.rows_done; }

  // Computes every `stride`-th tile of a head from `first` on, which balances causal work.
  void run(int64_t head, int64_t first, int64_t stride) {
    head_.select(head);
    int64_t count = 0;
    for (int64_t token = 0; token < p_.n; ++token) {
      if (head_.is_query(token)) queries_[count++] = token;
      else if (first == 0) write_zeros(token);
    }
    for (int64_t start = first * kTile; start < count; start += stride * kTile) {
      tile_.compute(queries_ + start, count - start);
      prefetch(start + stride * kTile, count);
      passes_.compute();
      if (p_.reduce != Reduce::none) passes_.moments(mean_, variance_);
      for (int i = 0; i < tile_.size; ++i) write(i);
    }
  }

 private:
  // This tile's results, and the next one's queries.
  BK_INLINE void prefetch(int64_t next, int64_t count) const {
    const View &out = outputs_.out, &var = outputs_.var;
    const int64_t b = head_.b, h = head_.h;
    for (int i = 0; i < tile_.size; ++i) {
      head_.prefetch(out, out.at(0, b, h, tile_.tokens[i]));
      if (var) head_.prefetch(var, var.at(b, h, tile_.tokens[i]));
      head_.prefetch(p_.query, p_.query.at(b, h, queries_[std::min(next + i, count - 1)]));
    }
  }

  void write_zeros(int64_t token) const {
    const View &out = outputs_.out, &var = outputs_.var;
    for (int64_t m = 0; m < (p_.reduce == Reduce::none ? p_.passes : 1); ++m)
      head_.write_zeros(out, out.at(m, head_.b, head_.h, token), 4);
    if (var) head_.write_zeros(var, var.at(head_.b, head_.h, token), 3);
  }

  void write(int i) {
    const View &out = outputs_.out, &var = outputs_.var;
    const int64_t b = head_.b, h = head_.h, token = tile_.tokens[i];
    if (p_.reduce == Reduce::none) {
      for (int64_t m = 0; m < p_.passes; ++m)
        head_.write(out, out.at(m, b, h, token), 4, passes_.row(m, i));
      return;
    }
    head_.write(out, out.at(0, b, h, token), 4, mean_ + i * head_.width);
    if (var) head_.write(var, var.at(b, h, token), 3, variance_ + i * head_.width);
  }

  const Problem& p_;
  const Outputs& outputs_;
  Head head_;
  Tile tile_;
  DirectRow direct_;
  Totals totals_;
  Passes passes_;
  Buffer<int32_t> queries_;
  Buffer<float> mean_, variance_;  // [query][width]
};

inline int64_t forward(const Problem& p, const Outputs& outputs, int threads) {
  // Heads are split only when there are too few to keep the threads busy: each part packs anew.
  const int64_t heads = p.batch * p.heads;
  const int64_t parts = std::min(ceil_div(8 * threads, heads), ceil_div(p.n, 4 * kTile));
  // With many, a task is a few adjacent heads, whose rows are often adjacent in memory.
  const int64_t run = std::clamp<int64_t>(heads / (16 * threads), 1, p.heads);
  const int64_t tasks = ceil_div(heads, run) * parts;
  std::vector<std::unique_ptr<Forward>> workers(team_size(threads, tasks));
  for (auto& worker : workers) worker.reset(new Forward(p, outputs));
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    [[maybe_unused]] FlushSubnormals flush;
    const int64_t first = task / parts * run;
    for (int64_t head = first; head < std::min(first + run, heads); ++head)
      workers[thread]->run(head, task % parts, parts);
  });
  int64_t direct_rows = 0;
  for (const auto& worker : workers) direct_rows += worker->direct_rows();
  return direct_rows;
}

}  // namespace bk::BK_ISA
