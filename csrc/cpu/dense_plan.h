// How the dense form is cut into tasks on the CPU. Whatever sets the order of a sum depends on the shape
// alone, never on the number of threads.
#pragma once

#include "common/problem.h"

namespace hcaps::cpu::HCAPS_ISA {

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// [0, total) in pieces of `step`.
struct Pieces {
  Index total, step;

  Index count() const { return ceil_div(total, step); }
  Range operator[](Index piece) const { return {piece * step, smaller(total, (piece + 1) * step)}; }
};

struct DensePlan {
  Index tiles;  // of samples
  // Inputs whose matrices are used for several tiles and products while they are in the L2 cache.
  Pieces groups;
  // A sweep's task is a chunk of inputs, which has its own partial sums, and a run of tiles.
  Pieces chunks, sweep_tiles;
  // The gradients' task is a group of inputs and a run of tiles, which has its own partial grad_weight.
  Pieces gradient_tiles;

  DensePlan(const Problem& problem, int tile_size, int threads) {
    constexpr Index kGroupWeights = 24 * 1024, kEnoughTasks = 64;
    tiles = ceil_div(problem.batch, tile_size);
    const Index input_weights = problem.outputs * problem.out_dim * problem.in_dim;
    // A group's inputs, for one tile, also have to stay in the L1 cache.
    const Index most_inputs = clamp(128 / problem.in_dim, 4, 16);
    groups = {problem.inputs, smaller(problem.inputs, clamp(kGroupWeights / input_weights, 4, most_inputs))};

    // Chunks of 32 inputs or more keep the partial sums under 1/32 of the votes.
    const Index wanted_chunks = ceil_div(kEnoughTasks, tiles);
    chunks = {problem.inputs, round_up(larger(32, ceil_div(problem.inputs, wanted_chunks)), groups.step)};
    sweep_tiles = {tiles, clamp(tiles * chunks.count() / (4 * threads), 1, smaller(tiles, 8))};

    const Index wanted_runs = ceil_div(kEnoughTasks, groups.count());
    gradient_tiles = {tiles, larger(ceil_div(tiles, wanted_runs), 32 * problem.in_dim / tile_size + 1)};
  }
};

}  // namespace hcaps::cpu::HCAPS_ISA
