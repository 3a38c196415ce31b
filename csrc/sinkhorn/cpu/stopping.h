// When a matrix's iterations end.
#pragma once

namespace bk::BK_ISA {

// What the forward pass left for this item. Any value gives a count that the buffers hold.
inline int64_t iterations_taken(const SinkhornProblem& p, int64_t item) {
  if (!p.counts) return p.iterations;
  const float count = p.counts[item];
  return count >= 1 && count <= p.iterations ? static_cast<int64_t>(count) : 1;
}

class Stopping {
 public:
  // For the forward pass.
  Stopping(const SinkhornProblem& p, float* errors)
      : most_(p.iterations), tol_(p.tol), counts_(p.counts), errors_(errors) {}
  // To repeat it.
  explicit Stopping(int64_t count) : most_(count) {}

  float error = 0;  // the caller sets it where `needs_error` says

  // Both are asked after t iterations.
  bool needs_error(int64_t t) const { return t > 0 && (counts_ || (errors_ && t == most_)); }
  bool is_done(int64_t t) const {
    if (t == most_ || (t % kBetweenSignals == kBetweenSignals - 1 && interrupted())) return true;
    return counts_ && t > 0 && !(error > tol_);  // NaN will not improve
  }

  void report(int64_t item, int64_t count) const {
    if (counts_) counts_[item] = static_cast<float>(count);
    if (errors_) errors_[item] = error;
  }

 private:
  static constexpr int64_t kBetweenSignals = 64;
  int64_t most_;
  double tol_ = 0;
  float *counts_ = nullptr, *errors_ = nullptr;
};

}  // namespace bk::BK_ISA
