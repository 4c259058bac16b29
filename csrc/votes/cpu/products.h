// The products for samples that go in tiles.
#pragma once

#include "common/memory.h"
#include "votes/problem.h"

namespace hcaps::cpu::HCAPS_ISA {

void products_in_tiles(const VoteProblem& problem, int threads, const Allocator& allocate);

}  // namespace hcaps::cpu::HCAPS_ISA
