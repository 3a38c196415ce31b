// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Values are compared with the log-domain definition in double, and gradients with its finite
// differences.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

using bk::Dtype;
using Doubles = std::vector<double>;

constexpr uint32_t kKey[] = {0xa4093822, 0x299f31d0};

Floats normal(int64_t size, float deviation = 1) {
  Floats values(size);
  for (float& x : values) x = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

double gumbel(uint32_t sample, uint32_t matrix, uint32_t i, uint32_t j) {
  std::array<uint32_t, 4> c{j, i / 4, matrix, sample};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * c[0], b = uint64_t{0xCD9E8D57} * c[2];
    c = {uint32_t(b >> 32) ^ c[1] ^ (kKey[0] + round * 0x9E3779B9), uint32_t(b),
         uint32_t(a >> 32) ^ c[3] ^ (kKey[1] + round * 0xBB67AE85), uint32_t(a)};
  }
  return -std::log(-std::log(((c[i % 4] >> 9) + 0.5) * 0x1p-23));
}

void log_normalise(double* x, int64_t count, int64_t step) {
  double largest = -INFINITY, total = 0;
  for (int64_t k = 0; k < count; ++k) largest = std::max(largest, x[k * step]);
  for (int64_t k = 0; k < count; ++k) total += std::exp(x[k * step] - largest);
  for (int64_t k = 0; k < count; ++k) x[k * step] -= largest + std::log(total);
}

struct Example {
  int64_t n, count = pick(1, n <= 16 ? 19 : n < 100 ? 3 : 1), samples = pick(1, n < 100 ? 2 : 1);
  int64_t iterations = pick(1, n < 100 ? 40 : 4), size = count * n * n;
  bool sized = n < 100 && !pick(0, 2), transposed = pick(0, 1);
  float noise_scale = sized ? 0 : 0.5f;
  double tau = 0.7;
  Floats scores = normal(size, 2), grad_out = normal(samples * size), direction = normal(size);
  std::vector<int64_t> sizes = std::vector<int64_t>(count, n);

  explicit Example(int64_t side) : n(side) {
    for (int64_t& used : sizes) used = sized ? pick(0, n) : n;
    if (pick(0, 1)) return;
    // All rows want column 0, so the scaling vectors drift and are absorbed.
    for (int64_t m = 0; m < count; ++m)
      for (int64_t i = 0; i < n; ++i) scores[m * n * n + place(i, 0)] += 60;
    for (int64_t m = 0; m < count; ++m)
      for (int64_t j = 1; j < n; ++j) scores[m * n * n + place(0, j)] += 40;
  }

  int64_t place(int64_t i, int64_t j) const { return transposed ? j * n + i : i * n + j; }
  bk::View view(Floats& x) const { return {x.data(), Dtype::f32, {size, n * n, n, 1}}; }

  bk::SinkhornProblem problem() {
    const bk::View given{scores.data(), Dtype::f32, {0, n * n, place(1, 0), place(0, 1)}};
    const bk::View limits = sized ? bk::View{sizes.data(), Dtype::i64, {1}} : bk::View{};
    return {samples, count, n, given, limits, {kKey[0], kKey[1]}, noise_scale, tau, iterations};
  }

  double noisy(int64_t item, int64_t i, int64_t j) const {
    const int64_t m = item % count;
    return scores[m * n * n + place(i, j)] + noise_scale * gumbel(item / count, m, i, j);
  }

  // The result, with the scores moved by step * direction.
  Doubles expected(double step = 0) const {
    Doubles out(samples * size, -INFINITY);
    for (int64_t item = 0; item < samples * count; ++item) {
      const int64_t used = sizes[item % count];
      const float* move = &direction[item % count * n * n];
      double* x = &out[item * n * n];
      for (int64_t i = 0; i < used; ++i)
        for (int64_t j = 0; j < used; ++j)
          x[i * n + j] = (noisy(item, i, j) + step * move[i * n + j]) / tau;
      for (int64_t t = 0; t < iterations; ++t) {
        for (int64_t i = 0; i < used; ++i) log_normalise(x + i * n, used, 1);
        for (int64_t j = 0; j < used; ++j) log_normalise(x + j, used, n);
      }
    }
    for (double& x : out) x = std::exp(x);
    return out;
  }

  double slope() const {
    const auto loss = [&](double step) {
      return std::inner_product(grad_out.begin(), grad_out.end(), expected(step).begin(), 0.);
    };
    return (loss(1e-6) - loss(-1e-6)) / 2e-6;
  }

  // Whether each sample is a permutation that no exchange of two rows improves.
  bool is_matching(const Floats& out) const {
    for (int64_t item = 0; item < samples * count; ++item) {
      const float* x = &out[item * n * n];
      std::vector<int64_t> of(n);
      for (int64_t i = 0; i < n; ++i)
        of[i] = std::find(x + i * n, x + (i + 1) * n, 1.f) - x - i * n;
      if (std::count(x, x + n * n, 0.f) != n * n - n || std::count(of.begin(), of.end(), n))
        return false;
      for (int64_t i = 0; i < n; ++i)
        for (int64_t k = 0; k < i; ++k) {
          const double kept = noisy(item, i, of[i]) + noisy(item, k, of[k]);
          if (of[i] == of[k] || noisy(item, i, of[k]) + noisy(item, k, of[i]) > kept + 1e-4)
            return false;
        }
    }
    return true;
  }
};

// The soft samples, the gradient and the hard samples.
std::array<Floats, 3> run(const bk::Kernels& kernels, Example& e, int threads, bool keep) {
  bk::SinkhornProblem p = e.problem();
  const int64_t each_history = 2 * e.iterations * e.n;
  Floats history(e.samples * e.count * each_history);
  if (keep)
    p.history = {history.data(), Dtype::f32, {e.count * each_history, each_history, e.n, 1}};
  Floats out(e.samples * e.size), each = out, hard = out, grad(e.size);
  kernels.soft(p, e.view(out), threads);
  kernels.backward(p, e.view(e.grad_out), e.view(each), {grad.data()}, threads);
  if (!e.sized) kernels.hard(p, e.view(hard), threads);
  return {out, grad, hard};
}

bool passes(Example& e) {
  const Doubles wanted = e.expected();
  const double wanted_slope = e.slope();
  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    const auto results = run(*kernels, e, 3, true);
    const auto& [out, grad, hard] = results;
    const double slope = std::inner_product(grad.begin(), grad.end(), e.direction.begin(), 0.);
    const bool close = std::equal(out.begin(), out.end(), wanted.begin(),
                                  [](double a, double b) { return std::abs(a - b) < 1e-5; });
    const bool right = close && std::abs(slope - wanted_slope) < 2e-4;
    const bool repeats = results == run(*kernels, e, 1, false);
    if (right && repeats && (e.sized || e.is_matching(hard))) continue;
    std::printf("FAILED on %s, n = %d: slope %g, wanted %g\n", isa.c_str(), int(e.n), slope,
                wanted_slope);
    good = false;
  }
  return good;
}

}  // namespace

int main() {
  return run_examples(64, [](int index) {
    // Both layouts, and then matrices that threads share.
    Example example(index < 40 ? index / 2 + 1 : index < 62 ? pick(17, 80) : pick(256, 270));
    return passes(example);
  });
}
