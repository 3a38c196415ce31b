// What the C++ tests share: seeded random sizes, and a run over numbered examples.
#pragma once

#include <cstdint>
#include <cstdio>
#include <random>

inline std::mt19937 generator(0);

inline int64_t pick(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

// Prints how many of passes(0), ..., passes(count - 1) hold, and returns the exit status.
template <class Test>
int run_examples(int count, Test passes) {
  int failed = 0;
  for (int index = 0; index < count; ++index) failed += !passes(index);
  std::printf("%d passed, %d failed\n", count - failed, failed);
  return failed != 0;
}
