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
    const bk::AssignmentProblem p{kCount, rows, columns, view, nullptr, nullptr, maximize, {}, -1};
    kernels->solve(p, out.data(), 2);
    for (int64_t item = 0; item < kCount; ++item) {
      const auto first = out.begin() + item * rows;
      if (is_best(&costs[item * size], columns, {first, first + rows}, least[item])) continue;
      std::printf("FAILED on %s: %d x %d\n", isa.c_str(), int(rows), int(columns));
      good = false;
    }
  }
  return good;
}

// The least total of a block, less the gate for each pair: the shorter side's subsets are searched.
template <class T>
double search_block(const T* cost, int64_t stride, int64_t r, int64_t c, double gate, bool full) {
  std::vector<double> best(1 << std::min(r, c), INFINITY);
  best[0] = 0;
  for (int64_t line = 0; line < std::max(r, c); ++line)
    for (int used = best.size() - 1; used >= 0; --used)
      for (int64_t k = 0; k < std::min(r, c); ++k) {
        const double pair = (r > c ? cost[line * stride + k] : cost[k * stride + line]) - gate;
        if (used >> k & 1) best[used] = std::min(best[used], best[used ^ 1 << k] + pair);
      }
  return full ? best.back() : *std::min_element(best.begin(), best.end());
}

// Tall, wide and empty blocks amid NaN, with a gate or without.
template <class T>
bool blocks_pass(bk::Dtype dtype, bool shortlists) {
  int64_t rows = shortlists ? 360 : pick(1, 40), columns = pick(1, shortlists ? 8 : 9);
  if (pick(0, 1)) std::swap(rows, columns);
  const int64_t size = rows * columns, range = pick(0, 1) ? 4 : 1000;
  const bool gated = pick(0, 1);
  const double gate = gated ? pick(0, pick(0, 1) ? range : range / 8) : 0;  // some leave few pairs
  std::vector<T> costs(kCount * size, NAN);
  std::vector<int64_t> heights(kCount), widths(kCount);
  std::vector<double> least(kCount);
  for (int64_t item = 0; item < kCount; ++item) {
    heights[item] = pick(0, 1) ? rows : pick(0, rows);
    widths[item] = pick(0, 1) ? columns : pick(0, columns);
    T* const cost = &costs[item * size];
    for (int64_t i = 0; i < heights[item]; ++i)
      for (int64_t j = 0; j < widths[item]; ++j)
        cost[i * columns + j] = pick(0, 3) ? static_cast<T>(pick(0, range)) : INFINITY;
    least[item] = search_block(cost, columns, heights[item], widths[item], gate, !gated);
  }
  const bk::View view{costs.data(), dtype, {size, columns, 1}};
  bk::AssignmentProblem p{kCount, rows, columns, view, &heights[0], &widths[0], false, {}, -2};
  if (gated) p.gate = gate;

  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    std::vector<int64_t> out(kCount * rows, columns);
    kernels->solve(p, out.data(), 2);
    for (int64_t item = 0; item < kCount; ++item) {
      std::vector<int> takers(columns);
      int64_t pairs = 0;
      double total = 0;
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t j = out[item * rows + i];
        if (j == p.unsolved) total = INFINITY;
        if (j < 0) continue;
        total += j < columns && !takers[j]++ ? costs[item * size + i * columns + j] - gate : NAN;
        ++pairs;
      }
      const bool full = pairs == std::min(heights[item], widths[item]);
      if (total == least[item] && (full || gated || std::isinf(total))) continue;
      std::printf("FAILED on %s: blocks of %d x %d\n", isa.c_str(), int(rows), int(columns));
      good = false;
    }
  }
  return good;
}

template <class T>
bool both_pass(bk::Dtype dtype, bool shortlists) {
  return passes<T>(dtype, shortlists) && blocks_pass<T>(dtype, shortlists);
}

}  // namespace

int main() {
  constexpr int kExamples = 200;
  return run_examples(kExamples, [](int index) {
    const bool large = index >= kExamples - 4;
    return index % 2 ? both_pass<float>(bk::Dtype::f32, large)
                     : both_pass<double>(bk::Dtype::f64, large);
  });
}
