// The CUDA path, as the binding sees it. Calls only enqueue work: they never allocate or synchronise.
#pragma once

#include <string>

#include "common/problem.h"

namespace hcaps::cuda {

struct Queue {
  int device;
  std::uintptr_t stream;
};

void route(const Problem& problem, Queue queue, const Allocator& allocate);
void squash(const SquashProblem& problem, Queue queue);

// Why the kernels cannot run on this device; empty if they can.
std::string obstacle(int device);

}  // namespace hcaps::cuda
