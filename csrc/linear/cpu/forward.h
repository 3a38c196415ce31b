// A block of rows is multiplied into scratch, and finished while it is in cache.
#pragma once

#include "forward_few.h"
#include "pages.h"
#include "panel.h"
#include "steps.h"

namespace bk::BK_ISA {

// What a block of `count` rows finishes with, and the input of the `next` rows in the list.
inline Lookahead forward_needs(const Problem& p, const Results& results, const int64_t* rows,
                               int64_t count, int64_t next) {
  Lookahead ahead;
  for (const View* array : {&p.residual, &results.out, &results.sums})
    for (int64_t r = 0; *array && r < count; ++r)
      ahead.add(array->as<float>() + rows[r] * p.out, p.out);
  for (int64_t r = count; r < count + next; ++r)
    ahead.add(p.input.as<float>() + rows[r] * p.in, p.in);
  return ahead;
}

// A row's result does not depend on its block, so the shares below may depend on the threads.
inline void forward_narrow(const Problem& p, const std::vector<int64_t>& live, const Packed& weight,
                           const Results& results, int threads) {
  const int64_t total = live.size();
  const int64_t share = kBlockRows * std::clamp<int64_t>(total / (kBlockRows * threads * 8), 1, 8);
  const int64_t tasks = ceil_div(total, share);
  const ScratchRows factors(team_size(threads, tasks), kBlockRows, p.in);
  const ScratchRows products(team_size(threads, tasks), kBlockRows, p.out);
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    const int64_t end = std::min(total, (task + 1) * share);
    for (int64_t first = task * share; first < end; first += kBlockRows) {
      const int64_t count = std::min(kBlockRows, end - first), *rows = &live[first];
      Lookahead ahead =
          forward_needs(p, results, rows, count, std::min(kBlockRows, end - first - count));
      const float* factor[kBlockRows];
      for (int64_t r = 0; r < count; ++r) factor[r] = factor_row(p, rows[r], factors.of(thread, r));
      const auto row = [&](int64_t r) { return factor[r]; };
      multiply(count, row, 1, weight, products.of(thread), products.stride, false, ahead);
      finish_rows(p, rows, count, products.of(thread), products.stride, results);
    }
  });
}

inline void forward_wide(const Problem& p, const std::vector<int64_t>& live, const Packed& weight,
                         const Results& results, int threads) {
  const int64_t total = live.size(), tiles = ceil_div(total, kTileRows);
  const int64_t tasks = std::min(tiles, round_up(ceil_div(total, kPanelRows), threads));
  const int team = team_size(threads, tasks);
  const ScratchRows factors(team, p.input_norm || p.input_dropout ? kPanelRows : 0, p.in);
  const ScratchRows products(team, kPanelRows, p.out);
  std::vector<Panel> panels(team);
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    const int64_t first = tiles * task / tasks * kTileRows, *rows = &live[first];
    const int64_t count = std::min(total, tiles * (task + 1) / tasks * kTileRows) - first;
    const float* factor[kPanelRows];
    for (int64_t r = 0; r < count; ++r) factor[r] = factor_row(p, rows[r], factors.of(thread, r));
    const auto row = [&](int64_t r) { return factor[r]; };
    multiply_panel(count, row, panels[thread], weight, products.of(thread), products.stride);
    for (int64_t r = 0; r < count; r += kBlockRows)
      finish_rows(p, rows + r, std::min(kBlockRows, count - r), products.of(thread, r),
                  products.stride, results);
  });
}

inline void forward(const Problem& p, const Results& results, int threads) {
  if (is_wide(p)) {
    prefer_huge_pages(results.out.data, p.rows * p.out);
    prefer_huge_pages(results.sums.data, p.rows * p.out);
  }
  const Rows rows(p);
  rows.clear_masked(results.out, p.out, threads);
  rows.clear_masked(results.sums, p.out, threads);
  if (rows.live.empty()) return;
  if (are_few(p, rows.live.size())) return forward_few(p, rows.live, results, threads);
  Packed weight(p.in, p.out);
  if (is_wide(p)) prefer_huge_pages(weight.strip(0, 0, 0), p.in * p.out);
  weight.set_columns(p.in, p.weight, threads);
  (is_wide(p) ? forward_wide : forward_narrow)(p, rows.live, weight, results, threads);
}

}  // namespace bk::BK_ISA
