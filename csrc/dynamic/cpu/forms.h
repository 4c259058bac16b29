// The entry points of the routing's forms.
#pragma once

#include "dynamic/problem.h"

namespace hcaps::cpu::HCAPS_ISA {

// Divides the samples between tiles and input_lanes.cpp.
void route_dense(const Problem& problem, int threads, const Allocator& allocate);
void route_direct(const Problem& problem, int threads, const Allocator& allocate);
void route_in_tiles(const Problem& problem, int threads, const Allocator& allocate);

}  // namespace hcaps::cpu::HCAPS_ISA
