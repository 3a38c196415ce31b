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

// Scales the line to `sum`.
void log_normalise(double* x, int64_t count, int64_t step, double sum) {
  double largest = -INFINITY, total = 0;
  for (int64_t k = 0; k < count; ++k) largest = std::max(largest, x[k * step]);
  for (int64_t k = 0; k < count; ++k) total += std::exp(x[k * step] - largest);
  for (int64_t k = 0; k < count; ++k) x[k * step] += std::log(sum / total) - largest;
}

struct Example {
  int64_t r, c, longer = std::max(r, c);
  bool given = pick(0, 1), log = given && pick(0, 1), stops = given && pick(0, 1);
  int64_t count = pick(1, longer <= 16 ? 19 : longer < 100 ? 3 : 1);
  int64_t samples = pick(1, longer < 100 && !given ? 2 : 1);
  int64_t iterations = pick(1, longer < 100 ? 40 : 4), size = count * r * c;
  bool sized = longer < 100 && !pick(0, 2), transposed = pick(0, 1);
  float noise_scale = given ? 0 : 0.5f;
  double tau = 0.7;
  Floats scores = normal(size, 2), grad_out = normal(samples * size), direction = normal(size);
  Floats a = Floats(count * r), b = Floats(count * c);
  Floats a_direction = normal(count * r), b_direction = normal(count * c);  // relative
  std::vector<int64_t> rows = std::vector<int64_t>(count, r);
  std::vector<int64_t> columns = std::vector<int64_t>(count, c);

  Example(int64_t height, int64_t width) : r(height), c(width) {
    for (int64_t m = 0; m < count; ++m) {
      if (sized) rows[m] = pick(0, r), columns[m] = pick(0, c);
      if (!rows[m] || !columns[m]) rows[m] = columns[m] = 0;
      share_out(&a[m * r], rows[m], columns[m]);
      share_out(&b[m * c], columns[m], columns[m]);
    }
    if (pick(0, 1)) return;
    // All rows want column 0, so the scaling vectors drift and are absorbed.
    for (int64_t m = 0; m < count; ++m)
      for (int64_t i = 0; i < r; ++i) scores[m * r * c + place(i, 0)] += 60;
    for (int64_t m = 0; m < count; ++m)
      for (int64_t j = 1; j < c; ++j) scores[m * r * c + place(0, j)] += 40;
  }

  // Now and then one sum is too small for scaling vectors.
  void share_out(float* sums, int64_t n, double total) const {
    for (int64_t k = 0; k < n; ++k) sums[k] = given ? pick(1, 4) : 1;
    if (given && n > 1 && !pick(0, 3)) sums[n - 1] = 1e-20f;
    const double factor = total / std::accumulate(sums, sums + n, 0.);
    for (int64_t k = 0; k < n; ++k) sums[k] *= factor;
  }

  int64_t place(int64_t i, int64_t j) const { return transposed ? j * r + i : i * c + j; }
  bk::View view(Floats& x) const { return {x.data(), Dtype::f32, {size, r * c, c, 1}}; }

  bk::SinkhornProblem problem() {
    const bk::View x{scores.data(), Dtype::f32, {0, r * c, place(1, 0), place(0, 1)}};
    const auto sums = [&](Floats& side, int64_t n) {
      return given ? bk::View{side.data(), Dtype::f32, {n, 1}} : bk::View{};
    };
    const auto sizes = [&](std::vector<int64_t>& side) {
      return sized ? bk::View{side.data(), Dtype::i64, {1}} : bk::View{};
    };
    return {samples, count, r, c, x, sums(a, r), sums(b, c), sizes(rows), sizes(columns),
            {kKey[0], kKey[1]}, noise_scale, tau, iterations, log, 1e-2};
  }

  double noisy(int64_t item, int64_t i, int64_t j) const {
    const int64_t m = item % count;
    return scores[m * r * c + place(i, j)] + noise_scale * gumbel(item / count, m, i, j);
  }

  // The result, with the inputs moved by step * direction. It is 0 outside the blocks.
  Doubles expected(const Floats& counts, double step = 0) const {
    Doubles out(samples * size);
    const auto sum = [&](const Floats& side, const Floats& move, int64_t k) {
      return side[k] * (1 + given * step * move[k]);
    };
    for (int64_t item = 0; item < samples * count; ++item) {
      const int64_t m = item % count;
      double* x = &out[item * r * c];
      for (int64_t i = 0; i < rows[m]; ++i)
        for (int64_t j = 0; j < columns[m]; ++j)
          x[i * c + j] = (noisy(item, i, j) + step * direction[(m * r + i) * c + j]) / tau;
      for (int64_t t = 0; t < (stops ? counts[m] : iterations); ++t) {
        for (int64_t i = 0; i < rows[m]; ++i)
          log_normalise(x + i * c, columns[m], 1, sum(a, a_direction, m * r + i));
        for (int64_t j = 0; j < columns[m]; ++j)
          log_normalise(x + j, rows[m], c, sum(b, b_direction, m * c + j));
      }
      for (int64_t i = 0; !log && i < rows[m]; ++i)
        for (int64_t j = 0; j < columns[m]; ++j) x[i * c + j] = std::exp(x[i * c + j]);
    }
    return out;
  }

  double slope(const Floats& counts) const {
    const auto loss = [&](double step) {
      const Doubles out = expected(counts, step);
      return std::inner_product(grad_out.begin(), grad_out.end(), out.begin(), 0.);
    };
    return (loss(1e-5) - loss(-1e-5)) / 2e-5;
  }

  // Whether each sample is a full matching that no exchange of two rows improves.
  bool is_matching(const Floats& out) const {
    for (int64_t item = 0; item < samples * count; ++item) {
      const float* x = &out[item * r * c];
      const int64_t pairs = std::min(rows[item % count], columns[item % count]);
      std::vector<std::array<int64_t, 2>> found;
      for (int64_t k = 0; k < r * c; ++k)
        if (x[k] == 1) found.push_back({k / c, k % c});
      if (int64_t(found.size()) != pairs || std::count(x, x + r * c, 0.f) != r * c - pairs)
        return false;
      for (int64_t k = 0; k < pairs; ++k)
        for (int64_t l = 0; l < k; ++l) {
          const auto [i, j] = found[k];
          const auto [p, q] = found[l];
          const double gain =
              noisy(item, i, q) + noisy(item, p, j) - noisy(item, i, j) - noisy(item, p, q);
          if (i == p || j == q || gain > 1e-4) return false;
        }
    }
    return true;
  }
};

// The soft samples, the three gradients, the hard samples, the iterations and the errors.
std::array<Floats, 7> run(const bk::Kernels& kernels, Example& e, int threads, bool keep) {
  bk::SinkhornProblem p = e.problem();
  Floats history(e.samples * e.count * e.iterations * (e.r + e.c));
  Floats counts(e.count), errors = counts;
  if (e.stops) p.counts = counts.data();
  else if (keep) p.history = history.data();
  Floats out(e.samples * e.size), each = out, hard = out, grad(e.size);
  Floats grad_a(e.a.size()), grad_b(e.b.size());
  bk::SinkhornGradients grads{e.view(each), {grad.data()}};
  if (e.given) grads.row_sums = grad_a.data(), grads.col_sums = grad_b.data();
  kernels.soft(p, e.view(out), e.given ? errors.data() : nullptr, threads);
  kernels.backward(p, e.view(e.grad_out), grads, threads);
  if (!e.given) kernels.hard(p, e.view(hard), threads);
  return {out, grad, grad_a, grad_b, hard, counts, errors};
}

bool passes(Example& e) {
  Floats taken;
  Doubles wanted;
  double wanted_slope = 0;
  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    const auto results = run(*kernels, e, 3, true);
    const auto& [out, grad, grad_a, grad_b, hard, counts, errors] = results;
    if (taken != counts) taken = counts, wanted = e.expected(taken), wanted_slope = e.slope(taken);
    double slope = std::inner_product(grad.begin(), grad.end(), e.direction.begin(), 0.);
    for (size_t i = 0; i < e.a.size(); ++i) slope += grad_a[i] * e.a[i] * e.a_direction[i];
    for (size_t j = 0; j < e.b.size(); ++j) slope += grad_b[j] * e.b[j] * e.b_direction[j];
    bool right = std::equal(out.begin(), out.end(), wanted.begin(), [](double a, double b) {
      return std::abs(a - b) < 1e-5 * std::max(1., std::abs(b));
    });
    right &= std::abs(slope - wanted_slope) < (e.log ? 2e-2 : 2e-4);
    for (int64_t m = 0; e.stops && m < e.count; ++m)
      right &= errors[m] <= 1e-2 || counts[m] == e.iterations;
    const bool repeats = results == run(*kernels, e, 1, false);
    if (right && repeats && (e.given || e.is_matching(hard))) continue;
    std::printf("FAILED on %s, %d x %d: slope %g, wanted %g\n", isa.c_str(), int(e.r), int(e.c),
                slope, wanted_slope);
    good = false;
  }
  return good;
}

}  // namespace

int main() {
  return run_examples(86, [](int index) {
    // Both layouts, matrices that threads share, and then sums that are split.
    const auto side = [&] { return index < 80 ? pick(1, index < 50 ? 20 : 80) : pick(256, 270); };
    const int64_t r = index == 84 ? 4300 : index == 85 ? 3 : side();
    Example example(r, index == 84 ? 3 : index == 85 ? 8300 : index % 3 ? side() : r);
    return passes(example);
  });
}
