// How the dense form is cut into tasks. Whatever sets the order of a sum depends on the shape alone, never
// on the number of threads.
#pragma once

#include "platform/cpu/lookahead.h"
#include "platform/cpu/tasks.h"

namespace hcaps::cpu::HCAPS_ISA {

// One tile of samples and one group of inputs.
struct Piece {
  Index tile;
  Range group;
};

struct Tiling {
  Index inputs, outputs;
  Index input_weights;  // J E D
  Pieces tiles;         // of samples
  Index group;          // inputs that are in the cache together
  Index outputs_ahead;  // that matrices are fetched
  Pieces chunks;        // of inputs, each with its own partial sums over inputs
  Pieces runs;          // of tiles, each with its own partial sums over samples

  // `rows` of a matrix pose share their weight.
  template <class Problem>
  Tiling(const Problem& problem, Index rows, Index tile_size)
      : inputs(problem.inputs),
        outputs(problem.outputs),
        input_weights(problem.outputs * problem.out_dim * problem.in_dim),
        tiles{problem.batch, tile_size},
        group(1) {
    constexpr Index kEnoughTasks = 32, kLongestChain = 256;
    // A group's inputs have to stay in the L1 cache, and its matrices in the L2 cache.
    while (2 * group * larger(rows * problem.in_dim, 8) * larger(tile_size, 16) <=
               (group < 4 ? 8192 : 2048) &&
           2 * group * input_weights <= 64 * 1024 && group < inputs) {
      group *= 2;
    }
    set_group(group);
    // Chunks of 32 inputs or more keep the partial sums under 1/32 of the votes.
    const Index wanted_chunks = ceil_div(kEnoughTasks, tiles.count());
    chunks = {inputs, round_up(clamp(ceil_div(inputs, wanted_chunks), 32, kLongestChain), group)};
    // Likewise for the partial gradients of the weight.
    const Index wanted_runs = ceil_div(kEnoughTasks, ceil_div(inputs, group));
    runs = {tiles.count(), larger(smaller(ceil_div(tiles.count(), wanted_runs), kLongestChain),
                                  32 * problem.in_dim / tile_size + 1)};
  }

  // To a power of two that is no larger.
  void set_group(Index size) {
    group = size;
    outputs_ahead = clamp(4096 * outputs / (group * input_weights), 1, outputs);
  }

  Range group_at(Index first) const { return {first, smaller(inputs, first + group)}; }

  // Spans of whole groups, for tasks that sum over no inputs.
  Pieces spans(int threads) const {
    return {inputs, group * larger(1, ceil_div(inputs, group) * runs.count() / (8 * threads))};
  }

  // A piece's part of a tensor [B, I, size].
  Window window(const Tensor& tensor, Index size, const Piece& piece) const {
    const Range samples = tiles[piece.tile];
    return {tensor, (samples.begin * inputs + piece.group.begin) * size, inputs * size, samples.size(),
            piece.group.size() * size};
  }

  // A walk takes a group through a run of tiles, and then the next group.
  Piece after(const Piece& piece, Range run) const {
    return piece.tile + 1 < run.end ? Piece{piece.tile + 1, piece.group}
                                    : Piece{run.begin, group_at(piece.group.end)};
  }

  // A piece's matrices are walked output by output. From one of output j to one that is needed a little
  // later.
  HCAPS_INLINE Index lead(Index j, Index matrix_size) const {
    return (j + outputs_ahead < outputs ? outputs_ahead : outputs_ahead + (group - 1) * outputs) *
           matrix_size;
  }

  // Matrices that are converted a group at a time: this piece's share in fetching the next group's.
  Window next_to_convert(const Tensor& matrices, const Piece& piece, Range run) const {
    const Index count =
        element_bytes(matrices.dtype) == 2 ? group_at(piece.group.end).size() * input_weights : 0;
    const Index share = ceil_div(count, run.size());
    return {matrices, piece.group.end * input_weights + (piece.tile - run.begin) * share, 0, 1, share};
  }
};

}  // namespace hcaps::cpu::HCAPS_ISA
