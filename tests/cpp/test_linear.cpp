// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Values are compared with plain loops in double, and gradients with their finite differences.
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>

#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

enum { kInput, kWeight, kBias, kResidual, kNormWeight, kNormBias, kArrays };
using Arrays = std::array<Floats, kArrays>;

// Odd eighths: their sums of products are exact, and with a bias in 128ths never zero.
Floats draw(int64_t size, float offset = 0) {
  Floats x(size);
  for (float& value : x) value = (2 * pick(-4, 3) + 1) / 8.f + offset;
  return x;
}

// Without dropout, at `arrays` plus `step` times `direction`.
std::vector<double> define(const bk::Problem& p, const Arrays& arrays, const Arrays& direction,
                           double step) {
  const auto at = [&](int which, int64_t i) {
    return arrays[which].empty() ? 0 : arrays[which][i] + step * direction[which][i];
  };
  std::vector<double> result(p.rows * p.out);
  for (int64_t r = 0; r < p.rows; ++r) {
    if (!p.mask[r]) continue;
    double *row = &result[r * p.out], mean = 0, variance = 0;
    for (int64_t c = 0; c < p.out; ++c) {
      double sum = at(kBias, c);
      for (int64_t t = 0; t < p.in; ++t)
        sum += at(kInput, r * p.in + t) * at(kWeight, c * p.in + t);
      row[c] = p.relu ? std::max(sum, 0.0) : sum + at(kResidual, r * p.out + c);
      mean += row[c] / p.out;
    }
    if (!p.norm_weight) continue;
    for (int64_t c = 0; c < p.out; ++c) variance += (row[c] - mean) * (row[c] - mean) / p.out;
    const double deviation = std::sqrt(variance + p.eps);
    for (int64_t c = 0; c < p.out; ++c)
      row[c] = (row[c] - mean) / deviation * at(kNormWeight, c) + at(kNormBias, c);
  }
  return result;
}

struct Results {
  Floats values;
  Arrays grads;
};

Results run(const bk::Kernels& kernels, const bk::Problem& p, const Arrays& arrays,
            const Floats& upstream) {
  Results found{upstream, arrays};
  Floats sums(p.norm_weight ? upstream.size() : 0);
  Arrays& g = found.grads;
  kernels.forward(p, found.values.data(), sums.data(), 2);
  kernels.backward(p, p.relu ? found.values.data() : sums.data(), upstream.data(),
                   {g[kInput].data(), g[kWeight].data(), g[kBias].data(), g[kResidual].data(),
                    g[kNormWeight].data(), g[kNormBias].data()},
                   2);
  return found;
}

template <class Expected>
bool is_close(const Floats& actual, const Expected& expected) {
  for (size_t i = 0; i < actual.size(); ++i)
    if (!(std::abs(actual[i] - expected[i]) <= 1e-3 * (1 + std::abs(expected[i])))) return false;
  return true;
}

bool passes(int index) {
  bk::Problem p;
  p.rows = pick(1, index % 4 == 0 ? 400 : 20);
  p.in = pick(1, index % 4 == 1 ? 300 : 20);
  p.out = pick(1, index % 4 == 2 ? 300 : 20);
  p.relu = index % 3 == 0;
  p.eps = 0.5;
  const int64_t size = p.rows * p.out, normed = index % 3 == 1 ? p.out : 0;
  const Arrays arrays{draw(p.rows * p.in),     draw(p.out * p.in), draw(p.out, 0x1p-7f),
                      draw(p.relu ? 0 : size), draw(normed),       draw(normed)};
  const Floats upstream = draw(size);
  const auto mask = std::make_unique<bool[]>(p.rows);
  for (int64_t r = 0; r < p.rows; ++r) mask[r] = pick(0, 3);
  p.mask = mask.get();
  p.input = arrays[kInput].data();
  p.weight = arrays[kWeight].data();
  p.bias = arrays[kBias].data();
  p.residual = arrays[kResidual].data();
  p.norm_weight = arrays[kNormWeight].data();
  p.norm_bias = arrays[kNormBias].data();

  Arrays direction;
  for (int which = 0; which < kArrays; ++which) direction[which] = draw(arrays[which].size());
  constexpr double kStep = 1e-6;
  const auto above = define(p, arrays, direction, kStep), below = define(p, arrays, direction, 0);
  double slope = 0;
  for (int64_t i = 0; i < size; ++i) slope += upstream[i] * (above[i] - below[i]) / kStep;

  bk::Problem dropping = p;
  dropping.input_dropout = dropping.dropout = {16384, 2};
  const Results plainest = run(bk::baseline::kernels, dropping, arrays, upstream);

  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    const Results found = run(*kernels, p, arrays, upstream);
    const Results dropped = run(*kernels, dropping, arrays, upstream);
    bool same = is_close(found.values, below) && is_close(dropped.values, plainest.values);
    double error = slope;
    for (int which = 0; which < kArrays; ++which) {
      same &= is_close(dropped.grads[which], plainest.grads[which]);
      for (size_t i = 0; i < direction[which].size(); ++i)
        error -= found.grads[which][i] * direction[which][i];
    }
    if (same && std::abs(error) < 1e-2) continue;
    std::printf("FAILED on %s: example %d\n", isa.c_str(), index);
    good = false;
  }
  return good;
}

}  // namespace

int main() { return run_examples(60, passes); }
