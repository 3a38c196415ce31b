// What the C++ tests share: seeded random sizes, and a run over numbered examples.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <random>
#include <vector>

inline std::mt19937 generator(0);

inline int64_t pick(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

using Floats = std::vector<float>;

// Eighths from `low` to 1.
inline Floats eighths(int64_t size, int low = -1) {
  Floats x(size);
  for (float& value : x) value = pick(8 * low, 8) / 8.f;
  return x;
}

inline Floats unwritten(int64_t size) { return Floats(size, NAN); }

inline std::unique_ptr<bool[]> random_mask(int64_t size) {
  auto mask = std::make_unique<bool[]>(size);
  for (int64_t at = 0; at < size; ++at) mask[at] = pick(0, 2);
  return mask;
}

// Whether `run(kernels)`, a list of arrays, is finite and about the same on each instruction set.
template <class Isas, class Run>
bool isas_agree(const Isas& isas, const Run& run) {
  const std::vector<Floats> first = run(*isas[0].second);
  bool good = true;
  for (const auto& [isa, kernels] : isas) {
    const std::vector<Floats> found = run(*kernels);
    for (size_t i = 0; i < found.size(); ++i)
      for (size_t at = 0; at < found[i].size(); ++at)
        good &= std::abs(found[i][at] - first[i][at]) <= 0.01f * (1 + std::abs(first[i][at]));
  }
  return good;
}

// Prints how many of passes(0), ..., passes(count - 1) hold, and returns the exit status.
template <class Test>
int run_examples(int count, Test passes) {
  int failed = 0;
  for (int index = 0; index < count; ++index) failed += !passes(index);
  std::printf("%d passed, %d failed\n", count - failed, failed);
  return failed != 0;
}
