// Threading over items of any size, each thread with its own scratch.
#pragma once

#include "common/simd.h"

namespace bk::BK_ISA {

// Calls body(item, scratch) for each item. A thread takes small items many at a time, and its
// scratch is Scratch(arguments...).
template <class Scratch, class Body, class... Arguments>
void for_each_item(int64_t items, int64_t elements_each, int threads, const Body& body,
                   const Arguments&... arguments) {
  constexpr int64_t kElementsPerTask = 2048;
  const int64_t run = ceil_div(kElementsPerTask, elements_each), tasks = ceil_div(items, run);
  std::vector<std::unique_ptr<Scratch>> scratch(team_size(threads, tasks));
  for (auto& own : scratch) own.reset(new Scratch(arguments...));
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    for (int64_t item = task * run; item < std::min(items, (task + 1) * run); ++item)
      body(item, *scratch[thread]);
  });
}

}  // namespace bk::BK_ISA
