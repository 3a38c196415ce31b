// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Each must write all of its results, and agree with the first. The Python tests have the oracle.
#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

bool passes(int index) {
  const int64_t k = pick(1, 15), batch = pick(0, 2), n = pick(0, index % 4 ? 9 : 140);
  const int64_t d = pick(3, index % 4 == 1 ? 150 : 20), out = pick(1, 90), size = batch * n * d;
  Floats rows = eighths(k * size);
  if (k > 2) std::copy_n(rows.begin(), size / 2, rows.begin() + 2 * size);
  const Floats residual = eighths(size), projection = eighths(d * d), vector = eighths(d);
  const Floats weight = eighths(out * d), bias = eighths(out);
  const auto mask = random_mask(batch * n);
  const bk::Problem p{k, batch, n, d, out, rows.data(), residual.data(), projection.data(),
                      vector.data(), vector.data(), vector.data(), weight.data(), bias.data(),
                      mask.get(), 1e-5f};
  return isas_agree(bk::supported_isas(), [&](const bk::Kernels& kernels) {
    std::vector<Floats> r(3, unwritten(size));
    r.push_back(unwritten(batch * (1 + k) * out));
    kernels.forward(p, {r[0].data(), r[1].data(), r[2].data(), r[3].data()}, 2);
    return r;
  });
}

}  // namespace

int main() { return run_examples(40, passes); }
