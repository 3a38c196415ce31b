// The CUDA kernels on the CPU, for the sanitizers. Every buffer has its exact size.

// With these limits, 33 to 64 columns take two warps, 65 take two columns a thread, 71 take the
// workspace, and a block takes several items.
#define BK_MOST_SHARED_BYTES (1024 + 32 * 70)
#define BK_MOST_BLOCKS 2
#define BK_MOST_THREADS 64
#include "assignment/cuda/kernels.cu"
#include "sinkhorn/cuda/kernels.cu"

namespace {

using namespace bk;
std::mt19937 generator;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::exit(1);
}

// No cycle of moves, among taken and free columns, may lower the cost (Floyd-Warshall).
template <class T>
void require_optimal(const T* cost, double sign, const int64_t* matched, int rows, int columns) {
  std::vector<double> change(columns * columns);
  std::vector<int> takers(columns);
  for (int i = 0; i < rows; ++i) {
    require(matched[i] >= 0 && matched[i] < columns && !takers[matched[i]]++, "a matching");
    const T* row = cost + i * columns;
    for (int j = 0; j < columns; ++j)
      change[matched[i] * columns + j] = sign * (double{row[j]} - row[matched[i]]) + 1e-9;
  }
  double* d = change.data();
  for (int via = 0; via < columns; ++via)
    for (double* from = d; from < d + columns * columns; from += columns)
      for (int to = 0; to < columns; ++to)
        from[to] = std::min(from[to], from[via] + d[via * columns + to]);
  for (int j = 0; j < columns; ++j) require(d[j * columns + j] >= 0, "the best matching");
}

template <class T>
std::vector<T> random_values(size_t count, unsigned levels) {
  std::vector<T> values(count);
  for (T& x : values) x = T(generator() % levels) / levels - T(0.5);
  return values;
}

// Of five items, the second holds NaN, and the third has a row that is all forbidden.
template <class T>
void test_assignment(int rows, int columns, bool maximize, unsigned levels) {
  const int items = 5, size = rows * columns;
  std::vector<T> cost = random_values<T>(items * size, levels);
  cost[2 * size - 1] = NAN;
  std::fill_n(&cost[3 * size - columns], columns, maximize ? -INFINITY : INFINITY);
  std::vector<int64_t> out(items * rows);
  std::vector<char> workspace(cuda::workspace_bytes(items, columns));
  const View view{cost.data(), sizeof(T) == 8 ? Dtype::f64 : Dtype::f32, {size, columns, 1}};
  const cuda::Batch batch{items, rows, columns, workspace.data(), nullptr};
  const cuda::AssignmentProblem problem{rows, columns, view, nullptr, nullptr, maximize, NAN, -1};
  require(!cuda::solve(batch, problem, out.data()), "a launch");
  for (int i = rows; i < 3 * rows; ++i) require(out[i] == -1, "no matching");
  for (int item : {0, 3, 4})
    require_optimal(&cost[item * size], maximize ? -1 : 1, &out[item * rows], rows, columns);
}

// Whole, empty, tall and wide blocks amid NaN, two of them with sizes that must be clamped. With a
// column for each row at the gate's cost, the matching is a full one.
void test_gated_blocks(int rows, int columns) {
  constexpr float kGate = -0.375;
  const int items = 5, shorter = std::min(rows, columns), longer = std::max(rows, columns);
  const int64_t heights[] = {1ll << 40, -1, shorter, 3, rows - 1};
  const int64_t widths[] = {columns + 1, 2, 4, shorter, columns - 2};
  const auto block = [&](int item) {
    return std::pair<int, int>(std::clamp<int64_t>(heights[item], 0, rows),
                               std::clamp<int64_t>(widths[item], 0, columns));
  };
  std::vector<float> cost = random_values<float>(items * rows * columns, 1000);
  for (size_t at = 0; at < cost.size(); ++at) {
    const auto [r, c] = block(at / (rows * columns));
    if (int(at / columns % rows) >= r || int(at % columns) >= c) cost[at] = NAN;
  }
  std::vector<int64_t> out(items * rows);
  std::vector<char> workspace(cuda::workspace_bytes(items, longer));
  const View view{cost.data(), Dtype::f32, {rows * columns, columns, 1}};
  const cuda::Batch batch{items, shorter, longer, workspace.data(), nullptr};
  const cuda::AssignmentProblem problem{rows, columns, view, heights, widths, false, kGate, -2};
  require(!cuda::solve(batch, problem, out.data()), "a launch");
  for (int item = 0; item < items; ++item) {
    const auto [r, c] = block(item);
    int64_t* const matched = &out[item * rows];
    std::vector<float> extended(r * (c + r), kGate);
    for (int i = r; i < rows; ++i) require(matched[i] == -1, "no column outside the block");
    for (int i = 0; i < r; ++i) {
      std::copy_n(&cost[(item * rows + i) * columns], c, &extended[i * (c + r)]);
      require(matched[i] >= -1 && matched[i] < c, "a column of the block, or none");
      if (matched[i] < 0) matched[i] = c + i;
    }
    require_optimal(extended.data(), 1, matched, r, c + r);
  }
}

// The scores are transposed. The noise's own values are checked from Python.
void test_sampling(int n, int samples) {
  const int size = n * n;
  const int64_t key[] = {0x12345678, 0xfedcba98};
  std::vector<float> scores = random_values<float>(size, 1000), out(samples * size), noisy(size);
  std::vector<char> workspace(cuda::workspace_bytes(samples, n));
  const View view{scores.data(), Dtype::f32, {size, 1, n}};
  const cuda::Batch batch{samples, n, n, workspace.data(), nullptr};
  require(!cuda::sample_hard(batch, view, 1, key, 0.5f, out.data()), "a launch");
  for (int sample = 0; sample < samples; ++sample) {
    std::vector<int64_t> matched(n, -1);
    for (int i = 0; i < n; ++i)
      for (int j = 0; j < n; ++j) {
        uint32_t words[] = {uint32_t(j), uint32_t(i / 4), 0, uint32_t(sample)};
        cuda::philox(words, key[0], key[1]);
        noisy[i * n + j] = scores[j * n + i] + 0.5f * cuda::gumbel(words[i % 4]);
        const float value = out[sample * size + i * n + j];
        require(value == 0 || (value == 1 && matched[i] < 0), "a matrix of zeros and ones");
        if (value == 1) matched[i] = j;
      }
    require_optimal(noisy.data(), -1, matched.data(), n, n);
  }
}

}  // namespace

int main() {
  require(std::isfinite(cuda::gumbel(0)) && std::isfinite(cuda::gumbel(~0u)), "finite noise");
  test_assignment<float>(1, 1, false, 1000);
  test_assignment<float>(35, 35, false, 1000);
  test_assignment<double>(34, 34, true, 3);
  test_assignment<double>(20, 70, false, 1000);
  test_assignment<float>(20, 71, true, 1000);
  test_gated_blocks(34, 34);
  test_gated_blocks(71, 9);
  test_sampling(3, 3);
  test_sampling(41, 4);
  test_sampling(71, 1);
  std::puts("passed");
}
