// A block of rows is multiplied into scratch, and finished while it is in cache.
#pragma once

#include "dropout.h"
#include "product.h"
#include "rows.h"

namespace bk::BK_ISA {

// to = residual + dropout(relu(product + bias)). It may be `product` itself, which is spoiled.
inline void finish_row(const Problem& p, int64_t row, float* product, float* to) {
  const float *bias = p.bias, *residual = p.residual ? p.residual + row * p.out : nullptr;
  const Vec floor = splat(p.relu ? 0 : -kInf);
  const auto activated = [&](Piece c) BK_SWEEP {
    return max(floor, bias ? c.of(product) + c.of(bias) : c.of(product));
  };
  const auto finish = [&](Piece c, Vec x) BK_SWEEP {
    c.put(to, residual ? x + c.of(residual) : x);
  };
  if (!p.dropout) return sweep(p.out, [&](Piece c) BK_SWEEP { finish(c, activated(c)); });
  sweep(p.out, [&](Piece c) BK_SWEEP { c.put(product, activated(c)); });
  drop_product(p, row, product);
  sweep(p.out, [&](Piece c) BK_SWEEP { finish(c, c.of(product)); });
}

inline void normalise_row(const Problem& p, const float* sum, Moments m, float* to) {
  const float *weight = p.norm_weight, *bias = p.norm_bias;
  sweep(p.out, [&](Piece c) BK_SWEEP {
    const Vec x = (c.of(sum) - m.mean) * m.inverse_std * c.of(weight);
    c.put(to, bias ? x + c.of(bias) : x);
  });
}

// `rows` lists this block's `count` rows, and then the `next` rows that this thread will take.
// `product` is scratch for a block of the product, and then for one of the input.
inline void forward_block(const Problem& p, const Packed& weight, const int64_t* rows,
                          int64_t count, int64_t next, float* product, float* result, float* sums) {
  Lookahead ahead;
  for (const float* array : std::array<const float*, 3>{p.residual, result, sums})
    for (int64_t r = 0; array && r < count; ++r) ahead.add(array + rows[r] * p.out, p.out);
  for (int64_t r = count; r < count + next; ++r) ahead.add(p.input + rows[r] * p.in, p.in);
  const int64_t stride = scratch_stride(p.out);
  const float* input[kBlockRows];
  for (int64_t r = 0; r < count; ++r)
    input[r] = dropped_input(p, rows[r], product + kBlockRows * stride + r * scratch_stride(p.in));
  multiply(count, [&](int64_t r) { return input[r]; }, 1, weight, product, stride, false, ahead);

  const auto sum = [&](int64_t r) {
    if (!p.norm_weight) return result + rows[r] * p.out;
    return sums ? sums + rows[r] * p.out : product + r * stride;
  };
  for (int64_t r = 0; r < count; ++r) finish_row(p, rows[r], product + r * stride, sum(r));
  if (!p.norm_weight) return;
  Moments of_row[kBlockRows];  // in a loop of their own, the rows' latencies overlap
  for (int64_t r = 0; r < count; ++r) of_row[r] = moments(sum(r), p.out, p.eps);
  for (int64_t r = 0; r < count; ++r) normalise_row(p, sum(r), of_row[r], result + rows[r] * p.out);
}

inline void forward(const Problem& p, float* result, float* sums, int threads) {
  const Rows rows(p);
  rows.clear_masked(result, p.out, threads);
  rows.clear_masked(sums, p.out, threads);
  Packed weight(p.in, p.out);
  weight.set_columns(p.in, p.weight, threads);

  // A row's result does not depend on its block, so the shares may depend on the threads.
  const int64_t live = rows.live.size();
  const int64_t size = kBlockRows * (scratch_stride(p.out) + scratch_stride(p.in));
  const int64_t share = kBlockRows * std::clamp<int64_t>(live / (kBlockRows * threads * 8), 1, 8);
  const int64_t tasks = ceil_div(live, share);
  const Buffer<float> products = scratch(team_size(threads, tasks) * size);
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    const int64_t end = std::min(live, (task + 1) * share);
    for (int64_t first = task * share; first < end; first += kBlockRows) {
      const int64_t count = std::min(kBlockRows, end - first);
      forward_block(p, weight, &rows.live[first], count, std::min(kBlockRows, end - first - count),
                    products + thread * size, result, sums);
    }
  });
}

}  // namespace bk::BK_ISA
