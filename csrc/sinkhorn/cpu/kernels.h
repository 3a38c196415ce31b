// sinkhorn and gumbel_sinkhorn: picks the layout, and shares the work between threads.
#pragma once

#include "assignment/cpu/batches.h"
#include "sinkhorn/cpu/backward.h"
#include "sinkhorn/cpu/hard.h"
#include "sinkhorn/cpu/log_domain.h"

namespace bk::BK_ISA {

// Calls body(item, worker) for each of the items, which hold `matrices` each. Threads take whole
// items, but large ones that would leave some threads idle are taken in turn, by all together.
template <class Worker, class Body>
void share_items(const SinkhornProblem& p, int64_t items, int matrices, int threads,
                 const Body& body) {
  constexpr int64_t kSmallestShared = 256 * 256;
  const int64_t elements = p.rows * p.columns, spare = items % threads;
  const int64_t team = std::min<int64_t>(threads, p.rows / Grid<AlongRows>::kChunkRows);
  const int64_t whole = elements >= kSmallestShared && spare < team ? items - spare : items;
  if (whole > 0) for_each_item<Worker>(whole, elements * matrices, threads, body, p, 1);
  if (whole == items) return;
  Worker together(p, threads);
  for (int64_t item = whole; item < items; ++item) {
    body(item, together);
    if (interrupted()) throw Interrupted{};
  }
}

// Calls worker.run(item, arguments...) on scaling vectors, and on logarithms where that fails.
template <template <class> class Worker, class Fallback, class... Arguments>
void run_all(const SinkhornProblem& p, bool measured, int threads, const Arguments&... arguments) {
  const int64_t matrices = p.samples * p.count;
  std::vector<char> given_up(p.row_sums ? matrices : 0);
  const auto run = [&](int64_t item, auto& worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    if (!worker.run(item, arguments...)) given_up[item] = true;
  };
  const bool small = std::max(p.rows, p.columns) <= AcrossBatch::kLargest;
  if (small && !p.row_sums && !p.log && !p.counts && !measured)
    return share_items<Worker<AcrossBatch>>(p, ceil_div(matrices, kLanes), kLanes, threads, run);
  share_items<Worker<AlongRows>>(p, matrices, 1, threads, run);

  std::vector<int64_t> rest;
  for (size_t item = 0; item < given_up.size(); ++item)
    if (given_up[item]) rest.push_back(item);
  share_items<Fallback>(p, rest.size(), 1, threads,
                        [&](int64_t k, Fallback& worker) { worker.run(rest[k], arguments...); });
}

inline void soft(const SinkhornProblem& p, const View& out, float* errors, int threads) {
  run_all<Iterations, LogDomain>(p, errors != nullptr, threads, out, errors);
}

inline void hard(const SinkhornProblem& p, const View& out, int threads) {
  const auto run = [&](int64_t item, HardSampler& sampler) { sampler.run(item, out); };
  for_each_item<HardSampler>(p.samples * p.count, p.rows * p.columns, threads, run, p);
}

// In order of sample, whatever the number of threads. Overwrites the first sample.
inline void sum_samples(const SinkhornProblem& p, float* each, const View& total, int threads) {
  constexpr int64_t kBlock = 4096;
  const int64_t elements = p.count * p.rows * p.columns;
  parallel_for(ceil_div(elements, kBlock), threads, [&](int64_t block, int) {
    const int64_t begin = block * kBlock, end = std::min(elements, begin + kBlock);
    for (int64_t s = 1; s < p.samples; ++s)
      for (int64_t e = begin; e < end; ++e) each[e] += each[s * elements + e];
    store_row(total, begin, 1, end - begin, each + begin);
  });
}

inline void backward(const SinkhornProblem& given, const View& grad_out,
                     const SinkhornGradients& grads, int threads) {
  SinkhornProblem p = given;
  if (p.counts) {  // scratch follows the iterations that ran, and not their limit
    p.iterations = 1;
    for (int64_t item = 0; item < p.count; ++item)
      p.iterations = std::max(p.iterations, iterations_taken(given, item));
  }
  run_all<Backward, LogDomainBackward>(p, false, threads, grad_out, grads);
  if (grads.total) sum_samples(p, grads.each.as<float>(), grads.total, threads);
}

const Kernels kernels = {soft, hard, backward};

}  // namespace bk::BK_ISA
