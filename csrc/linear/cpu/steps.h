// The steps on each side of the product, on rows in scratch. Every forward kernel shares them.
#pragma once

#include "dropout.h"
#include "gelu.h"
#include "norm.h"
#include "product.h"
#include "rows.h"

namespace bk::BK_ISA {

// dropout(norm(input)) for one row: where it lies if nothing changes it, and else in `room`.
BK_INLINE const float* factor_row(const Problem& p, int64_t row, float* room) {
  const float* x = read_row(p.input, row, p.in, room);
  if (!p.input_norm && !p.input_dropout) return x;
  if (p.input_norm) normalise(p.input_norm, x, p.in, moments(x, p.in, p.eps), room);
  else if (x != room) copy_row(x, 1, room, 1, p.in);
  if (p.input_dropout) drop_input(p, row, room);
  return room;
}

// to = residual + dropout(activation(product + bias)). It may be `product`, which is spoiled.
// `sums` receives what a GELU takes.
inline void sum_row(const Problem& p, int64_t row, float* product, const float* residual,
                    const View& sums, float* to) {
  const float* bias = p.bias;
  const auto biased = [&](Piece c) BK_SWEEP {
    return bias ? c.of(product) + c.of(bias) : c.of(product);
  };
  const auto finish = [&](Piece c, Vec x) BK_SWEEP {
    c.put(to, residual ? x + c.of(residual) : x);
  };
  if (p.gelu) {
    float* taken = sums ? place_of(sums, row, p.out, product) : product;
    sweep(p.out, [&](Piece c) BK_SWEEP { c.put(taken, biased(c)); });
    if (sums) write_row(sums, row, p.out, taken);
    float* activated = p.dropout ? product : to;
    sweep(p.out, [&](Piece c) BK_SWEEP { c.put(activated, gelu(c.of(taken))); });
  } else {
    const Vec floor = splat(p.relu ? 0 : -kInf);
    if (p.dropout) sweep(p.out, [&](Piece c) BK_SWEEP { c.put(product, max(floor, biased(c))); });
    else sweep(p.out, [&](Piece c) BK_SWEEP { finish(c, max(floor, biased(c))); });
  }
  if (!p.dropout) return;
  drop_product(p, row, product);
  sweep(p.out, [&](Piece c) BK_SWEEP { finish(c, c.of(product)); });
}

// All that follows the product, for at most kBlockRows `rows`, whose products are spoiled.
// `spare` is one more scratch row, which only a 16-bit residual needs.
inline void finish_rows(const Problem& p, const int64_t* rows, int64_t count, float* products,
                        int64_t stride, const Results& results, float* spare = nullptr) {
  const View& kept = p.norm ? results.sums : results.out;
  float* sum[kBlockRows];
  for (int64_t r = 0; r < count; ++r) {
    float* product = products + r * stride;
    const float* residual = p.residual ? read_row(p.residual, rows[r], p.out, spare) : nullptr;
    sum[r] = kept ? place_of(kept, rows[r], p.out, product) : product;
    sum_row(p, rows[r], product, residual, results.sums, sum[r]);
    if (kept) write_row(kept, rows[r], p.out, sum[r]);
  }
  if (!p.norm) return;
  Moments of_row[kBlockRows];  // in a loop of their own, the rows' latencies overlap
  for (int64_t r = 0; r < count; ++r) of_row[r] = moments(sum[r], p.out, p.eps);
  for (int64_t r = 0; r < count; ++r) {
    float* to = place_of(results.out, rows[r], p.out, products + r * stride);
    normalise(p.norm, sum[r], p.out, of_row[r], to);
    write_row(results.out, rows[r], p.out, to);
  }
}

}  // namespace bk::BK_ISA
