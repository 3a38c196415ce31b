// Runs native work without the GIL, in a way that Ctrl-C can stop.
#pragma once

#include <Python.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "common/parallel.h"

namespace bk {

// Python's own handler only notes the signal, for when the call has ended. This one goes before it.
class CtrlC {
 public:
  CtrlC() {
    if (!is_main_thread() || sigaction(SIGINT, nullptr, &previous_)) return;
    const auto handler = previous_.sa_handler;
    if (previous_.sa_flags & SA_SIGINFO || handler == SIG_DFL || handler == SIG_IGN) return;
    struct sigaction ours = previous_;
    ours.sa_handler = [](int number) {
      previous_.sa_handler(number);
      pressed_ = true;
    };
    pressed_ = false;
    if (!sigaction(SIGINT, &ours, nullptr)) stop_flag = &pressed_;
  }

  ~CtrlC() {
    if (std::exchange(stop_flag, nullptr)) sigaction(SIGINT, &previous_, nullptr);
  }

 private:
  static bool is_main_thread() {
#if defined(__APPLE__)
    return pthread_main_np();
#else
    return syscall(SYS_gettid) == getpid();
#endif
  }

  static inline struct sigaction previous_;
  static inline std::atomic<bool> pressed_;
};

struct Unlocked {
  ~Unlocked() { PyEval_RestoreThread(state); }
  PyThreadState* state = PyEval_SaveThread();
};

// False if Python's handler has raised. After one that does not, the work starts again.
template <class Work>
bool run_unlocked(const Work& work) {
  do {
    try {
      const CtrlC watch;
      const Unlocked unlocked;
      work();
      return true;
    } catch (const Interrupted&) {
    }
  } while (!PyErr_CheckSignals());
  return false;
}

}  // namespace bk
