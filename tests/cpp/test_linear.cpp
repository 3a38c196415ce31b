// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Values are compared with plain loops in double, and gradients with their finite differences.
#include <cmath>
#include <cstdio>
#include <memory>
#include <numeric>
#include <random>

#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

enum { kInput, kWeight, kBias, kResidual, kScale, kShift, kInputScale, kInputShift, kArrays };
using Arrays = std::array<Floats, kArrays>;
using Doubles = std::vector<double>;

// Odd eighths: their sums of products are exact, and with a bias in 128ths never zero.
Floats draw(int64_t size, float offset = 0) {
  Floats x(size);
  for (float& value : x) value = (2 * pick(-4, 3) + 1) / 8.f + offset;
  return x;
}

bk::View view(const Floats& x) { return {const_cast<float*>(x.data())}; }

void normalise(double* row, const Doubles& scale, const Doubles& shift, double eps) {
  const size_t width = scale.size();
  double mean = 0, variance = 0;
  for (size_t c = 0; c < width; ++c) mean += row[c] / width;
  for (size_t c = 0; c < width; ++c) variance += (row[c] - mean) * (row[c] - mean) / width;
  for (size_t c = 0; c < width; ++c)
    row[c] = (row[c] - mean) / std::sqrt(variance + eps) * scale[c] + shift[c];
}

// Without dropout, at `arrays` plus `step` times `direction`.
Doubles define(const bk::Problem& p, const Arrays& arrays, const Arrays& direction, double step) {
  std::array<Doubles, kArrays> at;
  for (int which = 0; which < kArrays; ++which)
    for (size_t i = 0; i < arrays[which].size(); ++i)
      at[which].push_back(arrays[which][i] + step * direction[which][i]);
  Doubles result(p.rows * p.out);
  for (int64_t r = 0; r < p.rows; ++r) {
    if (!p.mask[r]) continue;
    double *row = &result[r * p.out], *x = &at[kInput][r * p.in];
    normalise(x, at[kInputScale], at[kInputShift], p.eps);
    for (int64_t c = 0; c < p.out; ++c) {
      const double sum = std::inner_product(x, x + p.in, &at[kWeight][c * p.in], at[kBias][c]);
      if (p.relu) row[c] = std::max(sum, 0.0);
      else if (p.gelu) row[c] = sum * std::erfc(-sum / std::sqrt(2.0)) / 2;
      else row[c] = sum + at[kResidual][r * p.out + c];
    }
    normalise(row, at[kScale], at[kShift], p.eps);
  }
  return result;
}

// The (rows, columns) product of two matrices, each given as a function of its two indices.
template <class Left, class Right>
Floats product(int64_t rows, int64_t terms, int64_t columns, Left left, Right right) {
  Floats x(rows * columns);
  for (int64_t at = 0; at < rows * columns; ++at)
    for (int64_t t = 0; t < terms; ++t) x[at] += left(at / columns, t) * right(t, at % columns);
  return x;
}

auto matrix(const float* x, int64_t row_step, int64_t column_step) {
  return [=](int64_t r, int64_t c) { return x[r * row_step + c * column_step]; };
}

struct Found {
  Floats values;
  Arrays grads;
};

// With the kernels' own products, or `around` plain loops.
Found run(const bk::Kernels& kernels, const bk::Problem& p, const Arrays& arrays,
          const Floats& grad_out, bool around) {
  Found found{grad_out, arrays};
  Arrays& g = found.grads;
  Floats sums(p.norm || p.gelu ? grad_out.size() : 0);
  const bk::Results results{view(found.values), view(sums)};
  const bk::Upstream upstream{p.relu ? results.out : results.sums, view(grad_out)};
  const bk::Gradients grads{view(g[kInput]),       view(g[kResidual]),   g[kWeight].data(),
                            g[kBias].data(),       g[kScale].data(),     g[kShift].data(),
                            g[kInputScale].data(), g[kInputShift].data()};
  if (!around) {
    kernels.forward(p, results, 2);
    kernels.backward(p, upstream, grads, 2);
    return found;
  }
  const int64_t live = std::count(p.mask, p.mask + p.rows, true);
  Floats factor = unwritten(live * p.in), grad = unwritten(live * p.out);
  const auto x = matrix(factor.data(), p.in, 1);
  kernels.before(p, view(factor), 2);
  kernels.after(p, view(product(live, p.in, p.out, x, matrix(p.weight, 1, p.in))), results, 2);
  kernels.after_backward(p, upstream, view(grad), grads, 2);
  const Floats grad_factor =
      product(live, p.out, p.in, matrix(grad.data(), p.out, 1), matrix(p.weight, p.in, 1));
  kernels.before_backward(p, view(grad_factor), grads, 2);
  g[kWeight] = product(p.out, live, p.in, matrix(grad.data(), 1, p.out), x);
  return found;
}

template <class Expected>
bool is_close(const Floats& actual, const Expected& expected) {
  for (size_t i = 0; i < actual.size(); ++i)
    if (!(std::abs(actual[i] - expected[i]) <= 1e-3 * (1 + std::abs(expected[i])))) return false;
  return true;
}

constexpr int kNarrow = 60, kWide = 3;
constexpr int kFew = 42;  // rows, of which 31 are live

void pick_sizes(int index, bk::Problem& p) {
  if (index >= kNarrow) {  // a wide weight, with few rows and with many
    p.rows = index == kNarrow ? pick(760, 780) : pick(90, 130);
    p.in = pick(513, 540), p.out = pick(513, 540);
  } else if (index % 5 == 4) {  // few rows that fill vectors
    p.rows = kFew;
    p.in = pick(64, 300), p.out = pick(64, 100);
  } else {
    p.rows = pick(1, index % 5 == 0 ? 400 : 20);
    p.in = pick(1, index % 5 == 1 ? 300 : 20), p.out = pick(1, index % 5 == 2 ? 300 : 20);
  }
}

bool passes(int index) {
  bk::Problem p;
  pick_sizes(index, p);
  p.relu = index % 4 == 3, p.gelu = index % 4 == 2;
  p.eps = 0.5;
  const int64_t size = p.rows * p.out, last = index % 4 == 0 ? p.out : 0;
  const int64_t first = p.gelu || index % 8 == 1 ? p.in : 0, added = p.relu || p.gelu ? 0 : size;
  const Arrays arrays{draw(p.rows * p.in), draw(p.out * p.in), draw(p.out, 0x1p-7f), draw(added),
                      draw(last),          draw(last),         draw(first),          draw(first)};
  const Floats upstream = draw(size);
  const auto mask = std::make_unique<bool[]>(p.rows);
  for (int64_t r = 0; r < p.rows; ++r) mask[r] = p.rows == kFew ? r % 4 : pick(0, 3);
  p.mask = mask.get();
  p.input = view(arrays[kInput]);
  p.weight = arrays[kWeight].data();
  p.bias = arrays[kBias].data();
  p.residual = view(arrays[kResidual]);
  p.norm = {arrays[kScale].data(), arrays[kShift].data()};
  p.input_norm = {arrays[kInputScale].data(), arrays[kInputShift].data()};

  Arrays direction;
  for (int which = 0; which < kArrays; ++which) direction[which] = draw(arrays[which].size());
  constexpr double kStep = 1e-8;
  const auto above = define(p, arrays, direction, kStep), below = define(p, arrays, direction, 0);
  double slope = 0;
  for (int64_t i = 0; i < size; ++i) slope += upstream[i] * (above[i] - below[i]) / kStep;

  bk::Problem dropping = p;
  dropping.input_dropout = dropping.dropout = {16384, 2};
  const Found plainest = run(bk::baseline::kernels, dropping, arrays, upstream, false);

  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas())
    for (const bool around : {false, true}) {
      if (around && index >= kNarrow) continue;
      const Found found = run(*kernels, p, arrays, upstream, around);
      const Found dropped = run(*kernels, dropping, arrays, upstream, around);
      bool same = is_close(found.values, below) && is_close(dropped.values, plainest.values);
      double error = slope;
      for (int which = 0; which < kArrays; ++which) {
        same &= is_close(dropped.grads[which], plainest.grads[which]);
        for (size_t i = 0; i < direction[which].size(); ++i)
          error -= found.grads[which][i] * direction[which][i];
      }
      if (same && std::abs(error) < 1e-2) continue;
      std::printf("FAILED on %s: example %d%s\n", isa.c_str(), index, around ? ", around" : "");
      good = false;
    }
  return good;
}

}  // namespace

int main() { return run_examples(kNarrow + kWide, passes); }
