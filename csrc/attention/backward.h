// The backward pass. It recomputes the weights, so the forward pass saves nothing.
// Sums across heads are made in a fixed order: the bits do not depend on the thread count.
#pragma once

#include "mean_gradient.h"
#include "pass_gradient.h"

namespace bk::BK_ISA {

// One thread's scratch memory.
template <class Formula>
class Backward {
 public:
  Backward(const Problem& p, const Outputs& upstream, const Gradients& grads)
      : p_(p), grads_(grads), s_(p, upstream), head_(s_.head), formula_(s_), tokens_(p.n),
        grad_keys_((p.n + 1) * head_.width), grad_queries_(kTile * head_.width),
        factors_(head_.band) {}

  // Writes one head's gradients. That of its bias goes to `grad_bias`, which holds 2R+1 zeros.
  void run(int64_t head, double* grad_bias, float* relaxed_sums) {
    head_.select(head);
    fill(grad_keys_, (head_.count + 1) * head_.width);
    fill(s_.grad_values, (head_.count + 1) * head_.width);
    std::fill_n(&s_.grad_bias[0], head_.band, 0.);
    for (int64_t r = 0; r < head_.band; ++r)
      factors_[r] = head_.bias_overflows ? 0 : std::exp(head_.bias[r]);

    s_.block.start_head(relaxed_sums);
    const int64_t count = list_queries();
    for (int64_t start = 0; start < count; start += kTile) run_tile(tokens_ + start, count - start);
    s_.block.flush();

    write_by_key(grads_.key, grad_keys_);
    write_by_key(grads_.value, s_.grad_values);
    std::copy_n(&s_.grad_bias[0], head_.band, grad_bias + p_.radius - head_.radius);
  }

 private:
  // Lists the queries that have a gradient, block by block, and writes zeros for the others.
  int64_t list_queries() {
    int64_t count = 0;
    const auto add = [&](int64_t token) {
      if (head_.is_query(token) && has_gradient(token)) tokens_[count++] = token;
      else head_.write_zeros(grads_.query, grads_.query.at(head_.b, head_.h, token), 3);
    };
    for (int64_t rank = 0; p_.block && rank < p_.n; ++rank)
      if (s_.block.token_of_rank(rank) >= 0) add(s_.block.token_of_rank(rank));
    for (int64_t token = 0; token < p_.n; ++token)
      if (s_.block.rank(token) < 0) add(token);
    return count;
  }

  bool has_gradient(int64_t token) const {
    const View &out = s_.upstream.out, &var = s_.upstream.var;
    const int64_t b = head_.b, h = head_.h;
    head_.prefetch(out, out.at(0, b, h, std::min(token + Head::kRowsAhead, p_.n - 1)));
    for (int64_t m = 0; m < (p_.reduce == Reduce::none ? p_.passes : 1); ++m)
      if (!is_zero(out, out.at(m, b, h, token), 4)) return true;
    return var && !is_zero(var, var.at(b, h, token), 3);
  }

  bool is_zero(const View& view, int64_t offset, int axis) const {
    float* row = grad_queries_;
    head_.read(view, offset, axis, row);
    UVec bits{};
    for (int64_t c = 0; c < head_.width; c += kLanes) bits |= bit_cast<UVec>(load(row + c));
    return reduce_max(bits << 1 == 0 ? Vec{} : splat(1)) == 0;  // the shift drops the sign
  }

  void run_tile(const int32_t* tokens, int64_t remaining) {
    const Tile& tile = s_.tile;
    const int64_t width = head_.width;
    s_.tile.compute(tokens, remaining);
    fill(s_.grad_factor, head_.band);
    formula_.compute();
    for (int64_t r = 0; r < head_.band; ++r) s_.grad_bias[r] += factors_[r] * s_.grad_factor[r];
    finish_runs();

    const float* grad_scores = s_.grad_scores;
    gemm(tile.limit, width, tile.size, {grad_scores, kTile, 1}, tile.queries, grad_keys_, true);
    gemm(tile.size, width, tile.limit, {grad_scores, 1, kTile}, head_.keys, grad_queries_);
    scale_row(grad_queries_, p_.scale, grad_queries_, tile.size * width);
    for (int i = 0; i < tile.size; ++i)
      write(grads_.query, tile.tokens[i], grad_queries_ + i * width);
  }

  void finish_runs() {
    const Tile& tile = s_.tile;
    const auto rank = [&](int i) { return s_.block.rank(tile.tokens[i]); };
    int begin = 0;
    while (begin < tile.size && rank(begin) >= 0) {
      const int64_t first_rank = rank(begin) / p_.block * p_.block;
      int end = begin + 1;
      while (end < tile.size && rank(end) >= 0 && rank(end) < first_rank + p_.block) ++end;
      s_.block.enter(first_rank);
      formula_.finish({begin, end, true});
      begin = end;
    }
    formula_.finish({begin, tile.size, false});
  }

  void write(const View& view, int64_t token, const float* row) const {
    head_.write(view, view.at(head_.b, head_.h, token), 3, row);
  }

  void write_by_key(const View& view, float* rows) const {
    fill(rows + head_.count * head_.width, head_.width);  // the dummy key stands for padding
    for (int64_t token = 0; token < p_.n; ++token)
      write(view, token, rows + head_.key_of[token] * head_.width);
  }

  const Problem& p_;
  const Gradients& grads_;
  GradientTile s_;
  Head& head_;
  Formula formula_;
  Buffer<int32_t> tokens_;
  Buffer<float> grad_keys_;     // [key][width]
  Buffer<float> grad_queries_;  // [query][width]
  Buffer<float> factors_;       // [band]: exp(bias)
};

inline void sum_bias(const Problem& p, const std::vector<double>& by_sample, float* out) {
  const int64_t size = p.heads * (2 * p.radius + 1);
  for (int64_t at = 0; at < size; ++at) {
    double sum = 0;
    for (int64_t b = 0; b < p.batch; ++b) sum += by_sample[b * size + at];
    out[at] = sum;
  }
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
  // Each task owns a copy of the relaxed gradient, so their number is bounded: by the shape alone.
  constexpr int64_t kRelaxedFloats = 1 << 20, kFewestTasks = 8;
  const int64_t heads = p.batch * p.heads, band = 2 * p.radius + 1;
  const int64_t relaxed_size = p.passes * p.block * p.block;
  const int64_t tasks =
      p.block ? std::min(heads, std::max(kFewestTasks, kRelaxedFloats / relaxed_size)) : heads;
  Buffer<float> relaxed_sums(tasks * relaxed_size);
  std::vector<double> bias_sums(heads * band);
  std::vector<std::unique_ptr<Backward<Formula>>> workers(team_size(threads, tasks));
  for (auto& worker : workers) worker.reset(new Backward<Formula>(p, upstream, grads));

  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    [[maybe_unused]] FlushSubnormals flush;
    float* sums = relaxed_sums + task * relaxed_size;
    std::fill_n(sums, relaxed_size, 0.f);
    for (int64_t head = task; head < heads; head += tasks)
      workers[thread]->run(head, &bias_sums[head * band], sums);
  });
  sum_bias(p, bias_sums, grads.bias.as<float>());
  sum_relaxed(p, tasks, relaxed_sums, grads.relaxed.as<float>(), threads);
}

inline void backward(const Problem& p, const Outputs& upstream, const Gradients& grads,
                     int threads) {
  if (p.reduce == Reduce::none || upstream.var)
    backward_with<PassGradient>(p, upstream, grads, threads);
  else backward_with<MeanGradient>(p, upstream, grads, threads);
}

}  // namespace bk::BK_ISA
