// Runs every instruction set on exactly sized arrays, so that sanitizers see any stray access.
// The numbers are eighths, so every sum is exact and must equal that of plain loops.
#include "api.h"
#include "common/isa.h"
#include "examples.h"

namespace {

struct Results {
  Results(const bk::Problem& p, float start)
      : peaks(p.batch * p.out, start), input(p.batch * p.n * p.in, start),
        weight(p.out * p.in, start), bias(p.out, start) {}

  bool operator==(const Results& other) const {
    return peaks == other.peaks && input == other.input && weight == other.weight &&
           bias == other.bias;
  }

  Floats peaks, input, weight, bias;
};

Results define(const bk::Problem& p, const Floats& upstream) {
  Results r(p, 0);
  for (int64_t at = 0; at < p.batch * p.out; ++at) {
    const int64_t b = at / p.out, c = at % p.out;
    int64_t winner = -1;
    for (int64_t row = b * p.n; row < (b + 1) * p.n; ++row) {
      float sum = p.bias[c];
      for (int64_t t = 0; t < p.in; ++t) sum += p.input[row * p.in + t] * p.weight[c * p.in + t];
      if (p.mask[row] && sum > r.peaks[at]) r.peaks[at] = sum, winner = row;
    }
    if (winner < 0) continue;
    r.bias[c] += upstream[at];
    for (int64_t t = 0; t < p.in; ++t) {
      r.input[winner * p.in + t] += upstream[at] * p.weight[c * p.in + t];
      r.weight[c * p.in + t] += upstream[at] * p.input[winner * p.in + t];
    }
  }
  return r;
}

bool passes(int index) {
  bk::Problem p;
  p.batch = pick(0, index % 4 == 0 ? 60 : 4);
  p.n = pick(0, index % 4 == 1 ? 300 : 9);
  p.in = index % 4 == 2 ? pick(500, 1200) : pick(1, 20);
  p.out = pick(1, index % 4 >= 2 ? 200 : 20);
  const Floats input = eighths(p.batch * p.n * p.in), weight = eighths(p.out * p.in);
  const Floats bias = eighths(p.out), upstream = eighths(p.batch * p.out);
  const auto mask = random_mask(p.batch * p.n);
  p.input = input.data();
  p.weight = weight.data();
  p.bias = bias.data();
  p.mask = mask.get();
  const Results expected = define(p, upstream);

  bool good = true;
  for (const auto& [isa, kernels] : bk::supported_isas()) {
    Results found(p, 99);
    std::vector<int32_t> winners(found.peaks.size());
    kernels->forward(p, found.peaks.data(), winners.data(), 2);
    for (int32_t& winner : winners)  // what the backward pass is handed may hold anything
      if (winner < 0) winner = pick(0, 1) ? p.n : -7;
    kernels->backward(p, winners.data(), upstream.data(),
                      {found.input.data(), found.weight.data(), found.bias.data()}, 2);
    if (found == expected) continue;
    std::printf("FAILED on %s: example %d\n", isa.c_str(), index);
    good = false;
  }
  return good;
}

}  // namespace

int main() { return run_examples(60, passes); }
