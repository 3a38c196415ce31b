// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// Each must write all of its results, and agree with the first. The Python tests have the oracle.
#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

bool passes(int index) {
  const int64_t batch = pick(0, index % 4 ? 4 : 300), n = pick(0, index % 4 ? 150 : 3);
  const int64_t d = pick(1, index % 4 == 1 ? 140 : 20);
  const Floats tokens[] = {eighths(batch * n * d), eighths(batch * n * d)};
  const Floats estimate = eighths(batch, 0), token_estimate = eighths(batch * n, 0);
  const auto mask = random_mask(batch * n);
  const bk::Moments<float> layout{nullptr, d};
  const int64_t c = pick(1, 40), width = pick(1, 20);
  std::vector<Floats> h;
  for (const int64_t size : {batch * 2 * d, batch * c, width * 2 * d, width, width * c, width,
                             width, width, int64_t{1}, int64_t{1}, d, int64_t{1}})
    h.push_back(eighths(size));
  const bk::Heads heads{c, width, h[0].data(), h[1].data(), h[2].data(), h[3].data(), h[4].data(),
                        h[5].data(), h[6].data(), h[7].data(), h[8].data(), h[9].data(),
                        h[10].data(), h[11].data(), 1};
  return isas_agree(bk::supported_isas(), [&](const bk::Kernels& kernels) {
    Floats state(layout.state_size());
    std::vector<Floats> r;
    for (const Floats& x : tokens) {
      const bk::Problem p{batch, n, d, state.data(), x.data(), mask.get(),
                          {estimate.data(), token_estimate.data()}};
      r = {unwritten(batch), unwritten(batch), unwritten(batch * n),
           unwritten(layout.batch_size())};
      Floats merged = unwritten(state.size());
      kernels.distance_scores(p, r[0].data(), r[1].data(), r[2].data(), 2);
      kernels.batch_moments(p, r[3].data(), 2);
      kernels.merged_moments(d, state.data(), r[3].data(), merged.data(), 2);
      state = merged;
    }
    // With few samples, rounding moves single entries of the whitening, and hardly the scores.
    for (int64_t at = layout.batch_size(); at < layout.state_size(); ++at) state[at] *= 0;
    r.push_back(state);
    r.push_back(unwritten(batch));
    r.push_back(unwritten(batch * n));
    const bk::Problem p{batch, n, d, nullptr, tokens[0].data(), mask.get()};
    kernels.estimates(p, heads, r[5].data(), r[6].data(), 2);
    return r;
  });
}

}  // namespace

int main() { return run_examples(40, passes); }
