// sinkhorn and gumbel_sinkhorn: picks the layout, and shares the work between threads.
#pragma once

#include "assignment/cpu/batches.h"
#include "sinkhorn/cpu/backward.h"
#include "sinkhorn/cpu/hard.h"

namespace bk::BK_ISA {

// Calls body(item, worker) for each work item. Threads take whole items, but large ones that would
// leave some threads idle are taken in turn, by all together.
template <template <class> class Worker, class Layout, class Body>
void share_items(const SinkhornProblem& p, int threads, const Body& body) {
  constexpr int64_t kSmallestShared = 256;
  const int64_t items = ceil_div(p.samples * p.count, Layout::kMatrices), spare = items % threads;
  const int64_t team = std::min<int64_t>(threads, p.n / Grid<Layout>::kChunkRows);
  const int64_t whole = p.n >= kSmallestShared && spare < team ? items - spare : items;
  const auto run = [&](int64_t item, Worker<Layout>& worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    body(item, worker);
  };
  if (whole > 0)
    for_each_item<Worker<Layout>>(whole, p.n * p.n * Layout::kMatrices, threads, run, p, 1);
  if (whole == items) return;
  Worker<Layout> together(p, threads);
  for (int64_t item = whole; item < items; ++item) run(item, together);
}

template <template <class> class Worker, class Body>
void run_in_best_layout(const SinkhornProblem& p, int threads, const Body& body) {
  if (p.n <= AcrossBatch::kLargest) share_items<Worker, AcrossBatch>(p, threads, body);
  else share_items<Worker, AlongRows>(p, threads, body);
}

inline void soft(const SinkhornProblem& p, const View& out, int threads) {
  run_in_best_layout<Iterations>(p, threads, [&](int64_t item, auto& iterations) {
    iterations.run(item);
    iterations.write(out);
  });
}

inline void hard(const SinkhornProblem& p, const View& out, int threads) {
  const auto run = [&](int64_t item, HardSampler& sampler) { sampler.run(item, out); };
  for_each_item<HardSampler>(p.samples * p.count, p.n * p.n, threads, run, p);
}

// In order of sample, whatever the number of threads. Overwrites the first sample.
inline void sum_samples(const SinkhornProblem& p, float* each, const View& total, int threads) {
  constexpr int64_t kBlock = 4096;
  const int64_t elements = p.count * p.n * p.n;
  parallel_for(ceil_div(elements, kBlock), threads, [&](int64_t block, int) {
    const int64_t begin = block * kBlock, end = std::min(elements, begin + kBlock);
    for (int64_t s = 1; s < p.samples; ++s)
      for (int64_t e = begin; e < end; ++e) each[e] += each[s * elements + e];
    store_row(total, begin, 1, end - begin, each + begin);
  });
}

inline void backward(const SinkhornProblem& p, const View& grad_out, const View& each,
                     const View& total, int threads) {
  run_in_best_layout<Backward>(
      p, threads, [&](int64_t item, auto& worker) { worker.run(item, grad_out, each); });
  if (total) sum_samples(p, each.as<float>(), total, threads);
}

const Kernels kernels = {soft, hard, backward};

}  // namespace bk::BK_ISA
