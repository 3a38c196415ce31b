// Threading on torch's own OpenMP pool.
#pragma once

#include <algorithm>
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

// Calls body(task, thread) for every task, with thread < team_size(threads, tasks).
// Idle threads take the next task, so a result must not depend on which thread computes it.
// The body must not throw: allocate scratch beforehand, one set per thread.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
#if defined(_OPENMP)
  if (team_size(threads, tasks) > 1) {
#pragma omp parallel for schedule(dynamic) num_threads(team_size(threads, tasks))
    for (int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task, 0);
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
