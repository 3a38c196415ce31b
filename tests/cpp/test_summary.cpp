// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Each must write all of its results, and agree with the first. The Python tests have the oracle.
#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

bool passes(int) {
  const int64_t batch = pick(0, 3), n = pick(0, 150), d = pick(1, 40), m = pick(0, 9);
  const int64_t c = pick(0, 40), size = batch * n * d;
  const Floats variance = eighths(size, 0), mean = eighths(size), features = eighths(batch * m * c);
  const auto mask = random_mask(batch * n);
  const bk::Problem p{batch, n, d, m, c, variance.data(), mean.data(), features.data(), mask.get()};
  return isas_agree(bk::supported_isas(), [&](const bk::Kernels& kernels) {
    std::vector<Floats> r;
    for (const int64_t length : {batch * 2 * d, batch * c, batch, batch * n, size, size})
      r.push_back(unwritten(length));
    r.push_back(unwritten(features.size()));
    kernels.forward(p, {r[0].data(), r[1].data(), r[2].data(), r[3].data()}, 2);
    kernels.backward(p, {r[0].data(), r[1].data(), r[2].data(), r[3].data()},
                     {r[4].data(), r[5].data(), r[6].data()}, 2);
    bk::Problem pooled = p;  // The features stand in for the sums by token.
    pooled.n = m, pooled.parts = c, pooled.by_token = features.data(), pooled.mask = nullptr;
    for (const int64_t length : {batch * 2 * d, batch * c, batch, batch * m})
      r.push_back(c ? unwritten(length) : Floats{});
    if (c) kernels.forward(pooled, {r[7].data(), r[8].data(), r[9].data(), r[10].data()}, 2);
    return r;
  });
}

}  // namespace

int main() { return run_examples(40, passes); }
