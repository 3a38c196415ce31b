// Threading on torch's own OpenMP pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#if defined(_OPENMP)
#include <omp.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace bk {

inline int team_size(int threads, int64_t tasks) {
  return static_cast<int>(std::clamp<int64_t>(tasks, 1, threads));
}

// Set during a call that Ctrl-C may stop: see interrupt.h.
inline thread_local const std::atomic<bool>* stop_flag = nullptr;
inline thread_local bool in_task = false;
struct Interrupted {};

// A long task may then end early, with any result.
inline bool interrupted() { return stop_flag && stop_flag->load(std::memory_order_relaxed); }

// Calls body(task, thread) for every task, with thread < team_size(threads, tasks).
// Idle threads take the next task, so a result must not depend on which thread computes it.
// The body must not throw: allocate scratch beforehand, one set per thread.
// After Ctrl-C the outermost loop starts no more tasks, and throws, as results are missing.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  const std::atomic<bool>* const stop = stop_flag;
  const bool nested = in_task;
  const auto run = [&](int64_t task, int thread) {
    stop_flag = stop, in_task = true;
    if (nested || !interrupted()) body(task, thread);
    in_task = nested;
  };
#if defined(_OPENMP)
  if (team_size(threads, tasks) > 1) {
#pragma omp parallel for schedule(dynamic) num_threads(team_size(threads, tasks))
    for (int64_t task = 0; task < tasks; ++task) run(task, omp_get_thread_num());
  } else
#endif
    for (int64_t task = 0; task < tasks; ++task) run(task, 0);
  if (!nested && interrupted()) throw Interrupted{};
}

// While one lives, this thread's subnormal results become zero: on Intel CPUs each would cost
// over a hundred cycles, and small softmax weights produce many.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace bk
