// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Each must give permutations with the padding last, and the same ones as the baseline.
#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

using Indices = std::vector<int64_t>;

bool are_orders(const bk::Problem& p, const Indices& positions, const Indices& ranks) {
  Indices slots(p.n);
  std::iota(slots.begin(), slots.end(), 0);
  for (int64_t row = 0; row < p.passes * p.batch; ++row) {
    const int64_t *own = &positions[row * p.n], first = row % p.batch * p.n;
    const int64_t length = std::count(p.mask + first, p.mask + first + p.n, true);
    if (!std::is_permutation(slots.begin(), slots.end(), own)) return false;
    for (int64_t i = 0, seen = 0; i < p.n; ++i) {
      const bool real = p.mask[first + i];
      if ((own[i] < length) != real || ranks[first + i] != (real ? seen++ : -1)) return false;
    }
  }
  return true;
}

bool passes(int index) {
  bk::Problem p;
  p.passes = pick(1, 4);
  p.batch = pick(1, 4);
  p.n = pick(1, 150);
  p.block = index % 4 < 2 ? 0 : pick(1, 70);
  p.fixed = index % 2;
  p.spread = index % 3 ? pick(0, 9) / 2.0 : INFINITY;
  p.key = {uint32_t(generator()), uint32_t(generator())};
  Indices slots(index % 4 == 2 ? p.passes * p.block : 0);
  for (int64_t& slot : slots) slot = pick(-5, 80);
  std::vector<float> logits(index % 4 == 3 ? p.passes * p.block * p.block : 0);
  for (float& logit : logits) logit = pick(0, 5000) ? pick(-9, 9) / 4.f : NAN;
  const auto mask = std::make_unique<bool[]>(p.batch * p.n);
  for (int64_t at = 0; at < p.batch * p.n; ++at) mask[at] = pick(0, at / p.n);
  p.slots = slots.empty() ? nullptr : slots.data();
  p.logits = logits.empty() ? nullptr : logits.data();
  if (p.logits) p.spread = 1;
  p.mask = mask.get();

  Indices plainest(p.passes * p.batch * p.n), ranks(p.batch * p.n);
  bk::baseline::kernels.draw(p, plainest.data(), ranks.data(), 1);
  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    Indices positions(plainest.size());
    kernels->draw(p, positions.data(), ranks.data(), 2);
    if (positions == plainest && are_orders(p, positions, ranks)) continue;
    std::printf("FAILED on %s: example %d\n", isa.c_str(), index);
    good = false;
  }
  return good;
}

}  // namespace

int main() { return run_examples(80, passes); }
