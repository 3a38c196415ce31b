// The backward pass. It recomputes the weights, so the forward pass saves nothing.
// Sums across tasks are made in a fixed order: the bits do not depend on the thread count.
#pragma once

#include "key_sums.h"
#include "mean_gradient.h"
#include "pass_gradient.h"

namespace bk::BK_ISA {

// One thread's scratch memory.
template <class Formula>
class Backward {
 public:
  Backward(const Problem& p, const Outputs& upstream, const Gradients& grads)
      : p_(p), grads_(grads), s_(p, upstream), head_(s_.head), formula_(s_), tokens_(p.n),
        grad_keys_((p.n + 1) * head_.width), grad_queries_(kTile * head_.width) {}

  RelaxedBlock& block() { return s_.block; }

  // Share number `index`. The gradient of its bias goes to `grad_bias`, which holds 2R+1 zeros.
  // `next_head` is the one that this thread will take afterwards, or -1.
  void run(int64_t index, const Share& share, int64_t next_head, KeySums& key_sums,
           double* grad_bias) {
    head_.select(share.head);
    const int64_t size = (head_.count + 1) * head_.width;
    fill(grad_keys_, size);
    fill(s_.grad_values, size);
    std::fill_n(&s_.grad_bias[0], head_.band, 0.);
    s_.block.start_head();
    const int64_t count = list_queries(share.part == 0);
    share.for_tiles(count, [&](int64_t start) {
      look_ahead(share, start, count, next_head);
      run_tile(tokens_ + start, count - start);
    });

    std::copy_n(&s_.grad_bias[0], head_.band, grad_bias + p_.radius - head_.radius);
    if (share.parts > 1) key_sums.add(index, share, grad_keys_, s_.grad_values, size);
    if (share.part + 1 < share.parts) return;
    write_by_key(grads_.key, grad_keys_);
    write_by_key(grads_.value, s_.grad_values);
  }

 private:
  // Lists the queries that have a gradient, block by block. The others get zeros.
  int64_t list_queries(bool writes_zeros) {
    int64_t count = 0;
    const auto add = [&](int64_t token) {
      if (is_query(p_, head_.b, token) && has_gradient(token)) tokens_[count++] = token;
      else if (writes_zeros) head_.rows(grads_.query).write(token, head_.zeros());
    };
    for (int64_t rank = 0; p_.block && rank < p_.n; ++rank)
      if (s_.block.token_of_rank(rank) >= 0) add(s_.block.token_of_rank(rank));
    for (int64_t token = 0; token < p_.n; ++token)
      if (s_.block.rank(token) < 0) add(token);
    return count;
  }

  bool has_gradient(int64_t token) const {
    s_.upstream_rows(0).prefetch(std::min(token + Head::kRowsAhead, p_.n - 1));
    for (int64_t m = 0; m < (p_.reduce == Reduce::none ? p_.passes : 1); ++m)
      if (!is_zero(s_.upstream_rows(m), token)) return true;
    return s_.upstream.var && !is_zero(head_.rows(s_.upstream.var), token);
  }

  BK_INLINE bool is_zero(const TokenRows& rows, int64_t token) const {
    float* row = grad_queries_;
    rows.read(token, row);
    UVec bits{};
    for (int64_t c = 0; c < head_.width; c += kLanes) bits |= bit_cast<UVec>(load(row + c));
    return !any(bits << 1 != 0);  // the shift drops the sign
  }

  // This tile's results, the next one's queries, and a part of what is moved between heads.
  void look_ahead(const Share& share, int64_t start, int64_t count, int64_t next_head) {
    Lookahead& ahead = s_.tile.ahead;
    ahead.clear();
    ahead.add(s_.upstream.var, 0, share.head, tokens_[start], kTile);
    ahead.add(grads_.query, 0, share.head, tokens_[start], kTile);
    if (share.after(start) >= count) ahead.add(p_.query, 0, next_head, 0, kTile);
    else ahead.add(p_.query, 0, share.head, tokens_[share.after(start)], kTile);
    if (!ahead.holds_a_head()) return;
    ahead.add(grads_.key, 0, share.head, start, kTile);
    ahead.add(grads_.value, 0, share.head, start, kTile);
    ahead.add(p_.key, 0, next_head, start, kTile);
    ahead.add(p_.value, 0, next_head, start, kTile);
    ahead.add(s_.upstream.out, 1, next_head, start, kTile);
  }

  void run_tile(const int32_t* tokens, int64_t remaining) {
    const Tile& tile = s_.tile;
    const int64_t width = head_.width;
    s_.tile.compute(tokens, remaining);
    s_.window.compute();
    formula_.start();
    add_runs();
    formula_.finish();
    for (int64_t r = 0; r < head_.band; ++r) s_.grad_bias[r] += head_.factor[r] * s_.grad_factor[r];

    tile.sum_over_queries(s_.grad_scores, tile.queries, grad_keys_);
    tile.sum_over_keys(s_.grad_scores, head_.keys, grad_queries_);
    const TokenRows out = head_.rows(grads_.query);
    for (int i = 0; i < tile.size; ++i)
      out.write(tile.tokens[i], grad_queries_ + i * width, p_.scale);
  }

  void add_runs() {
    const Tile& tile = s_.tile;
    const auto rank = [&](int i) { return s_.block.rank(tile.tokens[i]); };
    int begin = 0;
    while (begin < tile.size && rank(begin) >= 0) {
      const int64_t first_rank = rank(begin) / p_.block * p_.block;
      int end = begin + 1;
      while (end < tile.size && rank(end) >= 0 && rank(end) < first_rank + p_.block) ++end;
      s_.block.enter(first_rank);
      formula_.add_run({begin, end, true});
      begin = end;
    }
    formula_.add_run({begin, tile.size, false});
  }

  void write_by_key(const View& view, float* rows) const {
    const TokenRows out = head_.rows(view);
    const int64_t n = p_.n, width = head_.width;
    fill(rows + head_.count * width, width);  // the dummy key stands for padding
    for (int64_t token = 0; token < n; ++token) {
      out.prefetch(std::min(token + Head::kRowsAhead, n - 1));
      out.write(token, rows + head_.key_of[token] * width);
    }
  }

  const Problem& p_;
  const Gradients& grads_;
  GradientTile s_;
  Head& head_;
  Formula formula_;
  Buffer<int32_t> tokens_;
  Buffer<float> grad_keys_;     // [key][width]
  Buffer<float> grad_queries_;  // [query][width]
};

inline void sum_bias(const Problem& p, const std::vector<Share>& shares,
                     const std::vector<double>& by_share, float* out) {
  const int64_t band = 2 * p.radius + 1;
  std::vector<double> sums(p.heads * band);
  for (size_t index = 0; index < shares.size(); ++index)
    for (int64_t r = 0; r < band; ++r)
      sums[shares[index].head % p.heads * band + r] += by_share[index * band + r];
  std::copy(sums.begin(), sums.end(), out);
}

// Adds up the tasks' sums, and puts i before j.
inline void sum_relaxed(const Problem& p, int64_t tasks, float* sums, float* out, int threads) {
  const int64_t side = p.block, area = side * side;
  parallel_for(side ? p.passes : 0, threads, [&](int64_t m, int) {
    float* total = sums + m * area;
    for (int64_t task = 1; task < tasks; ++task)
      for (int64_t at = 0; at < area; ++at) total[at] += total[task * p.passes * area + at];
    for (int64_t i = 0; i < side; ++i)
      for (int64_t j = 0; j < side; ++j) out[m * area + i * side + j] = total[j * side + i];
  });
}

template <class Formula>
void backward_with(const Problem& p, const Outputs& upstream, const Gradients& grads,
                   int threads) {
  // Each task owns a copy of the relaxed gradient, so their number is bounded.
  constexpr int64_t kRelaxedFloats = 32 * 5 * 64 * 64, kFewestTasks = 8;
  // The cuts show in the bits, so they suit many threads and cost little on one.
  constexpr int64_t kWantedShares = 32, kFewestQueries = 256;
  const int64_t band = 2 * p.radius + 1, relaxed_size = p.passes * p.block * p.block;
  // Without it their number does not show in the bits, and longer tasks can fetch further ahead.
  const int64_t most_tasks = p.block ? std::max(kFewestTasks, kRelaxedFloats / relaxed_size)
                                     : std::max<int64_t>(kWantedShares, 16 * threads);
  // So each share that waits for another is the first of its task.
  const auto shares = cut_into_shares(p, std::min(kWantedShares, most_tasks), kFewestQueries);
  const int64_t count = shares.size();
  int64_t tasks = std::min(count, most_tasks);
  // A task that stays with one bias shares the most between its blocks.
  if (tasks < count && tasks > p.heads && shares[0].parts == 1) tasks -= tasks % p.heads;

  Buffer<float> relaxed_sums(tasks * relaxed_size);
  std::vector<double> bias_sums(count * band);
  std::vector<std::unique_ptr<Backward<Formula>>> workers(team_size(threads, tasks));
  for (auto& worker : workers) worker.reset(new Backward<Formula>(p, upstream, grads));
  KeySums key_sums(shares, workers.size(), (p.n + 1) * round_up(p.d, kLanes));

  parallel_in_order(tasks, threads, [&](int64_t task, int thread) {
    Backward<Formula>& worker = *workers[thread];
    std::fill_n(relaxed_sums + task * relaxed_size, relaxed_size, 0.f);
    worker.block().start_task(relaxed_sums + task * relaxed_size);
    for (int64_t index = task; index < count; index += tasks)
      worker.run(index, shares[index], index + tasks < count ? shares[index + tasks].head : -1,
                 key_sums, &bias_sums[index * band]);
    worker.block().finish_task();
  });
  sum_bias(p, shares, bias_sums, grads.bias.as<float>());
  sum_relaxed(p, tasks, relaxed_sums, grads.relaxed.as<float>(), threads);
}

inline void backward(const Problem& p, const Outputs& upstream, const Gradients& grads,
                     int threads) {
  if (p.reduce == Reduce::none || upstream.var)
    backward_with<PassGradient>(p, upstream, grads, threads);
  else backward_with<MeanGradient>(p, upstream, grads, threads);
}

}  // namespace bk::BK_ISA
