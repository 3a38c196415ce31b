// The forward pass. A tile's bits do not depend on the thread that computes it.
#pragma once

#include "passes.h"
#include "schedule.h"

namespace bk::BK_ISA {

// One thread's scratch memory.
class Forward {
 public:
  Forward(const Problem& p, const Outputs& outputs)
      : p_(p), outputs_(outputs), head_(p), tile_(head_), direct_(tile_), totals_(tile_),
        passes_(tile_, direct_, totals_), queries_(p.n), mean_(kTile * head_.width),
        variance_(kTile * head_.width) {}

  int64_t direct_rows() const { return direct_.rows_done; }

  void run(const Piece& piece) {
    head_.select(piece.head);
    int64_t count = 0;
    for (int64_t token = 0; token < p_.n; ++token) {
      if (is_query(p_, head_.b, token)) queries_[count++] = token;
      else if (piece.part == 0) write_zeros(token);
    }
    piece.for_tiles(count, [&](int64_t start) {
      tile_.compute(queries_ + start, count - start);
      prefetch(piece.after(start), count);
      passes_.compute();
      if (p_.reduce != Reduce::none) passes_.moments(mean_, variance_);
      for (int i = 0; i < tile_.size; ++i) write(i);
    });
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
  // Heads are cut only where the threads could not otherwise be kept busy: each piece packs anew.
  const auto pieces = cut_into_pieces(p, 8 * threads, Piece::kChunk);
  // With many, a task is a few adjacent heads, whose rows are often adjacent in memory.
  const int64_t count = pieces.size();
  const int64_t run =
      pieces[0].parts > 1 ? 1 : std::clamp<int64_t>(count / (16 * threads), 1, p.heads);
  const int64_t tasks = ceil_div(count, run);
  std::vector<std::unique_ptr<Forward>> workers(team_size(threads, tasks));
  for (auto& worker : workers) worker.reset(new Forward(p, outputs));
  parallel_in_order(tasks, threads, [&](int64_t task, int thread) {
    for (int64_t index = task * run; index < std::min((task + 1) * run, count); ++index)
      workers[thread]->run(pieces[index]);
  });
  int64_t direct_rows = 0;
  for (const auto& worker : workers) direct_rows += worker->direct_rows();
  return direct_rows;
}

}  // namespace bk::BK_ISA
