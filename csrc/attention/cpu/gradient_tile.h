// What the formulas of the backward pass share for one tile, and the direct one among them.
#pragma once

#include "offset_sums.h"
#include "passes.h"
#include "relaxed.h"

namespace bk::BK_ISA {

// Adjacent queries of a tile that are in one block, or in none.
struct Run {
  int begin, end;
  bool in_block;
};

// With g_m the gradient of pass m's output o_m, Z_m its total and kept the weights after dropout,
// the derivative in the factor 1 + w of a pair (i, j) is
//
//   A_m = (kept_ij g_m . v_j - e_ij g_m . o_m) / Z_m,
//
// and the gradient of its score is the sum over passes of (1 + w) A_m.
struct GradientTile {
  const Problem& p;
  const Outputs& upstream;
  Head head;
  Tile tile;
  Window window;
  OffsetSums offset_sums;
  DirectRow direct;
  Totals totals;
  RelaxedBlock block;

  Buffer<float> grad_scores;  // [key][query]
  Buffer<float> grad_values;  // [key][width], summed over the head's tiles
  Buffer<float> grad_factor;  // [band]: the sum of A over the tile's split rows
  Buffer<double> grad_bias;   // [band], summed over the head's tiles
  Buffer<float> centres;      // [pass][query]: g_m . o_m

  GradientTile(const Problem& problem, const Outputs& upstream_gradients)
      : p(problem), upstream(upstream_gradients), head(p), tile(head), window(tile),
        offset_sums(head, window), direct(tile), totals(tile), block(head),
        grad_scores((p.n + 1) * kTile), grad_values((p.n + 1) * head.width),
        grad_factor(round_up(head.band, kLanes)), grad_bias(head.band), centres(p.passes * kTile),
        slopes_(p.n), discarded_(round_up(p.n, kLanes)) {
    fill(discarded_, round_up(p.n, kLanes));
    fill(grad_scores, (p.n + 1) * kTile);  // bands add zeros to rows beyond the limit
  }

  // The gradient of pass m, or of the mean.
  TokenRows upstream_rows(int64_t m) const { return head.rows(upstream.out, m); }

  // Adds A_m to the block. For a vector of queries from i on, formula(i) is a function that takes
  // a member and the place of its weights, and gives A_m.
  template <class Formula>
  BK_INLINE void add_to_block(int64_t m, Run run, const Formula& formula) {
    for (int i = run.begin / kLanes * kLanes; i < run.end; i += kLanes) {
      const auto derivative = formula(i);
      float* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const bool in_run = run.begin <= i + lane && i + lane < run.end;
        rows[lane] = in_run ? block.derivatives(m, tile.tokens[i + lane]) : discarded_;
      }
      for (int64_t first = 0; first < block.size; first += kLanes) {
        Vec square[kLanes];
        BK_UNROLL for (int l = 0; l < kLanes; ++l)
          square[l] = derivative(first + l, int64_t{block.keys[first + l]} * kTile + i);
        transpose(square);
        BK_UNROLL for (int lane = 0; lane < kLanes; ++lane)
          store(rows[lane] + first, load(rows[lane] + first) + square[lane]);
      }
    }
  }

  // Adds all that a run's direct rows contribute. grad_out(m, i) is g_m for query i.
  template <class GradOut>
  void add_direct_rows(Run run, const GradOut& grad_out) {
    totals.for_direct_rows([&](int64_t m, int i) {
      if (run.begin <= i && i < run.end && direct.compute(m, i))
        add_direct(m, i, grad_out(m, i), run.in_block);
    });
  }

 private:
  BK_NOINLINE void add_direct(int64_t m, int i, const float* grad_out, bool in_block) {
    const int64_t width = head.width;
    const float* softmax = direct.softmax;
    double sum = 0;
    for (int64_t j = 0; j < tile.limit; ++j) {
      const float factor = tile.dropout_factor(j, i);
      slopes_[j] = factor * dot(grad_out, head.values + j * width, width);
      sum += softmax[j] * slopes_[j];
      add_scaled(grad_values + j * width, softmax[j] * factor, grad_out, width);
    }
    const float centre = sum;
    for (int64_t j = 0; j < tile.limit; ++j) {
      slopes_[j] -= centre;
      grad_scores[j * kTile + i] += softmax[j] * slopes_[j];
    }
    const int32_t* near = head.near(m, tile.tokens[i]);
    for (int64_t r = 0; r < head.band; ++r)
      if (near[r] < tile.limit) grad_bias[r] += softmax[near[r]] * slopes_[near[r]];
    for (int64_t l = 0; in_block && l < block.size; ++l) {
      const int64_t j = block.keys[l];
      if (j >= tile.limit) continue;
      block.derivatives(m, tile.tokens[i])[l] += direct.unbiased(j) * slopes_[j];
    }
  }

  Buffer<float> slopes_;     // [key]: the loss's slope in each weight of a direct row
  Buffer<float> discarded_;  // [member]: takes A for the queries outside a run
};

}  // namespace bk::BK_ISA
