// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Totals are compared with a search over subsets of the columns, or with a planted optimum.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

constexpr int64_t kCount = 5, kLargestSearched = 10;

// Infinite if nothing is feasible, and NaN if a cost is.
template <class T>
double search(const T* cost, int64_t rows, int64_t columns) {
  if (std::any_of(cost, cost + rows * columns, [](T x) { return std::isnan(x); })) return NAN;
  std::vector<double> best(1 << columns, INFINITY);
  best[0] = 0;
  double least = INFINITY;
  for (int used = 0; used < 1 << columns; ++used) {
    const int row = __builtin_popcount(used);
    if (row == rows) least = std::min(least, best[used]);
    for (int j = 0; j < columns && row < rows; ++j)
      if (!(used >> j & 1))
        best[used | 1 << j] = std::min(best[used | 1 << j], best[used] + cost[row * columns + j]);
  }
  return least;
}

// Fills in one matrix with whole numbers, ties and infinities, and returns its least total.
template <class T>
double make_matrix(T* cost, int64_t rows, int64_t columns) {
  const int64_t range = pick(0, 1) ? 2 : 1000, forbidden_in_ten = pick(0, 7);
  for (int64_t at = 0; at < rows * columns; ++at)
    cost[at] = pick(0, 9) < forbidden_in_ten ? INFINITY : static_cast<T>(pick(0, range));
  if (columns <= kLargestSearched) {
    if (!pick(0, 9)) cost[pick(0, rows * columns - 1)] = NAN;
    return search(cost, rows, columns);
  }
  // A matching of zeros, hidden by offsets that add the same to every matching.
  std::vector<int64_t> planted(columns);
  std::iota(planted.begin(), planted.end(), 0);
  std::shuffle(planted.begin(), planted.end(), generator);
  for (int64_t i = 0; i < rows; ++i) cost[i * columns + planted[i]] = 0;
  double total = 0;
  for (int64_t line = 0; line < rows; ++line) {
    const T to_row = pick(-range, range), to_column = rows == columns ? pick(-range, range) : 0;
    for (int64_t j = 0; j < columns; ++j) cost[line * columns + j] += to_row;
    for (int64_t i = 0; i < rows; ++i) cost[i * columns + line] += to_column;
    total += to_row + to_column;
  }
  return total;
}

template <class T>
bool is_best(const T* cost, int64_t columns, std::vector<int64_t> matches, double least) {
  if (!std::isfinite(least)) return matches == std::vector<int64_t>(matches.size(), -1);
  double total = 0;
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i] < 0 || matches[i] >= columns) return false;
    total += cost[i * columns + matches[i]];
  }
  std::sort(matches.begin(), matches.end());
  return total == least && std::adjacent_find(matches.begin(), matches.end()) == matches.end();
}

template <class T>
bool passes(bk::Dtype dtype, bool shortlists) {
  const int64_t columns = shortlists ? pick(320, 360) : pick(1, pick(0, 1) ? kLargestSearched : 70);
  const int64_t rows = pick(0, 1) ? columns : pick(1, columns), size = rows * columns;
  std::vector<T> costs(kCount * size);
  std::vector<double> least;
  for (int64_t item = 0; item < kCount; ++item)
    least.push_back(make_matrix(&costs[item * size], rows, columns));
  const bool maximize = pick(0, 1);
  std::vector<T> given = costs;
  for (T& x : given) x = maximize ? -x : x;

  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    std::vector<int64_t> out(kCount * rows);
    const bk::View view{given.data(), dtype, {size, columns, 1}};
    kernels->solve({kCount, rows, columns, view, maximize}, out.data(), 2);
    for (int64_t item = 0; item < kCount; ++item) {
      const auto first = out.begin() + item * rows;
      if (is_best(&costs[item * size], columns, {first, first + rows}, least[item])) continue;
      std::printf("FAILED on %s: %d x %d\n", isa.c_str(), int(rows), int(columns));
      good = false;
    }
  }
  return good;
}

}  // namespace

int main() {
  constexpr int kExamples = 200;
  return run_examples(kExamples, [](int index) {
    const bool large = index >= kExamples - 4;
    return index % 2 ? passes<float>(bk::Dtype::f32, large) : passes<double>(bk::Dtype::f64, large);
  });
}
