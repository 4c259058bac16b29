// The CPU path, as the binding sees it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/problem.h"

namespace hcaps::cpu {

void route(const Problem& problem, int threads, const Allocator& allocate);
void squash(const SquashProblem& problem, int threads);

// The instruction sets that were built and that this processor runs, fastest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);
bool is_threaded();

// Switches timing on or off, and hands over the seconds that each kernel has taken since the last call.
std::map<std::string, double> profile(bool enable);

}  // namespace hcaps::cpu
