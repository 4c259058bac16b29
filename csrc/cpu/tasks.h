// Runs a kernel's tasks on OpenMP's threads, which torch shares.
#pragma once

#include "common/elements.h"

namespace hcaps::cpu {

using TaskFunction = void (*)(const void* body, Index task, int thread);

void run_tasks(const char* kernel, int threads, Index tasks, TaskFunction function, const void* body);

// Calls body(task, thread) for every task, with thread < min(threads, tasks). Tasks are cut by shape alone
// and write apart from each other, so results do not depend on the number of threads.
template <class Body>
inline void parallel_for(const char* kernel, int threads, Index tasks, const Body& body) {
  const TaskFunction call = [](const void* erased, Index task, int thread) {
    (*static_cast<const Body*>(erased))(task, thread);
  };
  run_tasks(kernel, threads, tasks, call, &body);
}

// Waking threads costs more than a few thousand multiplications do.
HCAPS_INLINE int threads_for(double multiplications, int threads) {
  return multiplications < 5e4 ? 1 : threads;
}

}  // namespace hcaps::cpu
