// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Values are compared with the definition in double, and gradients with its finite differences.
// With a 16-lane baseline, bf16 inputs take the AVX512-BF16 path, with its instruction emulated.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

using bk::Dtype;
using bk::Reduce;
using Doubles = std::vector<double>;

constexpr int64_t kBatch = 2, kHeads = 2;

Floats normal(int64_t size, float deviation = 1) {
  Floats values(size);
  for (float& x : values) x = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

// Cuts the numbers down to bf16, and returns their bits.
std::vector<uint16_t> truncate(Floats& values) {
  std::vector<uint16_t> halves(values.size());
  for (size_t at = 0; at < values.size(); ++at) {
    uint32_t bits;
    std::memcpy(&bits, &values[at], 4);
    halves[at] = bits >> 16;
    bits &= 0xffff0000u;
    std::memcpy(&values[at], &bits, 4);
  }
  return halves;
}

struct Example {
  bool is_long;  // enough for the backward pass to share a head among threads
  int64_t n = is_long ? 520 : pick(1, 70), d = is_long ? 1 : pick(1, 70);
  int64_t k = is_long ? 1 : pick(1, 7), radius = pick(0, 9);
  int64_t size = kBatch * kHeads * n * d, band = 2 * radius + 1;
  int64_t mask_rows = pick(0, 1) ? n : 1, block = pick(0, 1) * pick(1, 40);
  bool causal = is_long || pick(0, 1), masked = !is_long && pick(0, 2);
  bool dropout = !is_long && !pick(0, 3), bf16 = pick(0, 1), some_queries = !is_long && pick(0, 1);
  bool local = pick(0, 1);
  Reduce reduce = std::array{Reduce::mean, Reduce::mean_var, Reduce::none}[pick(0, 2)];
  int64_t outputs = (reduce == Reduce::none ? k : 1) * size;
  // query, key, value, bias
  std::array<Floats, 4> inputs{normal(size), normal(size), normal(size), normal(kHeads * band, 3)};
  Floats grad_out = normal(outputs), grad_var = normal(size);
  std::vector<int64_t> positions, ranks;
  std::vector<uint8_t> mask, query_mask;
  std::array<std::vector<uint16_t>, 3> halves;

  explicit Example(bool long_sequence)
      : is_long(long_sequence), positions(k * n), ranks(n), mask(kBatch * mask_rows * n),
        query_mask(kBatch * n) {
    for (int input = 0; bf16 && input < 3; ++input) halves[input] = truncate(inputs[input]);
    for (uint8_t& is_query : query_mask) is_query = !some_queries || pick(0, 2);
    for (auto row = positions.begin(); row != positions.end(); row += n) {
      std::iota(row, row + n, 0);
      if (!local) std::shuffle(row, row + n, generator);
      for (int64_t i = 1; local && i < n; ++i) std::swap(row[i], row[i - !pick(0, 3)]);
    }
    for (int64_t i = 0; i < n; ++i) ranks[i] = pick(0, 5) ? i : -1;
    for (uint8_t& attends : mask) attends = !masked || pick(0, 3);
  }

  bk::View heads(Floats& x) const { return {x.data(), Dtype::f32, {kHeads * n * d, n * d, d, 1}}; }

  bk::Outputs views(Floats& out, Floats& var) const {
    return {{out.data(), Dtype::f32, {size, kHeads * n * d, n * d, d, 1}},
            reduce == Reduce::mean_var ? heads(var) : bk::View{}};
  }

  bk::Problem problem() {
    bk::Problem p;
    p.batch = kBatch, p.heads = kHeads, p.n = n, p.d = d, p.passes = k, p.radius = radius;
    p.query = heads(inputs[0]), p.key = heads(inputs[1]), p.value = heads(inputs[2]);
    bk::View* views[] = {&p.query, &p.key, &p.value};
    for (int input = 0; bf16 && input < 3; ++input)
      views[input]->data = halves[input].data(), views[input]->dtype = Dtype::bf16;
    if (some_queries) p.query_mask = {query_mask.data(), Dtype::boolean, {n, 1}};
    p.bias = {inputs[3].data(), Dtype::f32, {band, 1}};
    p.positions = {positions.data(), Dtype::i64, {n, 0, 1}};
    if (block) p.ranks = {ranks.data(), Dtype::i64, {0, 1}};
    if (masked)
      p.mask = {mask.data(), Dtype::boolean, {mask_rows * n, 0, mask_rows > 1 ? n : 0, 1}};
    p.block = block, p.log_cap = 8, p.causal = causal, p.scale = 1 / std::sqrt(d);
    p.dropout_threshold = dropout ? 20000 : 0, p.reduce = reduce;
    return p;
  }

  // One row of one pass, by the definition. `row` counts the B * H * n queries.
  Doubles attend(const std::array<Doubles, 4>& x, int64_t m, int64_t row) const {
    const int64_t i = row % n, first = row - i, h = row / n % kHeads, b = row / n / kHeads;
    Doubles out(d);
    if (!query_mask[b * n + i]) return out;
    double total = 0;
    for (int64_t j = 0; j < (causal ? i + 1 : n); ++j) {
      if (!mask[(b * mask_rows + i % mask_rows) * n + j]) continue;
      const int64_t offset = positions[m * n + j] - positions[m * n + i];
      const double *query = &x[0][row * d], *key = &x[1][(first + j) * d];
      double score = std::inner_product(query, query + d, key, 0.) / std::sqrt(d);
      if (std::abs(offset) <= radius) score += x[3][h * band + radius + offset];
      const double weight = std::exp(score);
      total += weight;
      for (int64_t c = 0; c < d; ++c) out[c] += weight * x[2][(first + j) * d + c];
    }
    for (double& value : out) value = total ? value / total : 0;
    return out;
  }

  // The outputs and the variance, with input `moved` shifted by step * direction.
  std::array<Doubles, 2> expected(int moved = 0, const Floats& direction = {},
                                  double step = 0) const {
    std::array<Doubles, 4> x;
    for (int input = 0; input < 4; ++input)
      x[input].assign(inputs[input].begin(), inputs[input].end());
    for (size_t at = 0; at < direction.size(); ++at) x[moved][at] += step * direction[at];
    Doubles passes, mean(size), var(size);
    for (int64_t m = 0; m < k; ++m)
      for (int64_t row = 0; row < size / d; ++row)
        for (double value : attend(x, m, row)) passes.push_back(value);
    for (int64_t at = 0; at < k * size; ++at) mean[at % size] += passes[at] / k;
    for (int64_t at = 0; reduce == Reduce::mean_var && at < k * size; ++at)
      var[at % size] += std::pow(passes[at] - mean[at % size], 2) / k;
    return {reduce == Reduce::none ? passes : mean, var};
  }

  double slope(int input, const Floats& direction) const {
    const auto loss = [&](double step) {
      const auto [out, var] = expected(input, direction, step);
      return std::inner_product(out.begin(), out.end(), grad_out.begin(), 0.) +
             std::inner_product(var.begin(), var.end(), grad_var.begin(), 0.);
    };
    return (loss(1e-6) - loss(-1e-6)) / 2e-6;
  }
};

bool close(const Floats& actual, const Doubles& wanted) {
  return std::equal(actual.begin(), actual.end(), wanted.begin(),
                    [](double a, double b) { return std::abs(a - b) < 1e-4; });
}

// Pooling must keep the totals of the mean and of the variance.
bool pools(Example& e, const bk::Kernels& kernels, const Floats& mean, const Floats& var) {
  bk::Problem p = e.problem();
  p.reduce = Reduce::pooled;
  const int64_t by_run = kBatch * kHeads * bk::ceil_div(e.n, bk::kPooledTokens) * e.d;
  Floats out(e.size), sums = unwritten(2 * by_run + kBatch * kHeads * e.n);
  kernels.forward(p, {e.views(out, out).out, {}, sums.data()}, 2);
  const auto has_total = [&](int64_t first, int64_t end, const Floats& x) {
    const double total = std::accumulate(x.begin(), x.end(), 0.);
    return std::abs(std::accumulate(sums.begin() + first, sums.begin() + end, -total)) < 1e-2;
  };
  return has_total(0, by_run, mean) && has_total(by_run, 2 * by_run, var) &&
         has_total(2 * by_run, sums.size(), var);
}

// Dropout and the relaxed gradient run for the sanitizers; the Python tests check their values.
bool passes(Example& e, int input) {
  const bk::Problem p = e.problem();
  const Floats direction = normal(e.inputs[input].size());
  const auto wanted = e.expected();
  const double wanted_slope = e.slope(input, direction);
  bool good = bk::indices_are_valid(p);
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    Floats out(e.outputs), var(e.size), relaxed(e.k * e.block * e.block);
    auto grads = e.inputs;
    kernels->forward(p, e.views(out, var), 2);
    kernels->backward(p, e.views(e.grad_out, e.grad_var),
                      {e.heads(grads[0]), e.heads(grads[1]), e.heads(grads[2]), {grads[3].data()},
                       {relaxed.data()}}, 2);
    const double slope =
        std::inner_product(direction.begin(), direction.end(), grads[input].begin(), 0.);
    const bool finite = std::isfinite(std::accumulate(relaxed.begin(), relaxed.end(), slope));
    const bool right = close(out, wanted[0]) && close(var, wanted[1]) &&
                       std::abs(slope - wanted_slope) < 2e-3;
    const bool pooled = e.reduce != Reduce::mean_var || pools(e, *kernels, out, var);
    if (finite && pooled && (e.dropout || right)) continue;
    std::printf("FAILED on %s: slope %g, wanted %g\n", isa.c_str(), slope, wanted_slope);
    good = false;
  }
  return good;
}

}  // namespace

int main() {
  return run_examples(48, [](int index) {
    Example example(index == 1);
    return passes(example, index % 4);
  });
}
