// Each warp takes one output, and keeps a group's votes in registers from the agreement to the transform. In
// between, the logits meet in shared memory, where a team of up to four lanes takes the row of one (input,
// sample), with up to four outputs a lane.
#include "dynamic/cuda/fused.h"
#include "softmax/cuda/rows.cuh"
#include "votes/cuda/walk.cuh"

namespace hcaps::cuda {
namespace {

// Output j is entry j / size of the team's member j % size. The members' gaps spread a softmax over the
// banks.
struct RowLayout {
  QuadTeam::Size team;
  int member_pitch, size, turn_rows;

  RowLayout(int inputs, int outputs)
      : team(outputs > 8 ? 2 : outputs > 4),
        member_pitch(inputs * kTile + (kWarp >> team.shift)),
        size(ceil_div(outputs, 1 << team.shift) * entry_pitch(inputs)),
        turn_rows(outputs * kWarp >> team.shift) {}

  HCAPS_INLINE static constexpr int entry_pitch(int inputs) { return 4 * inputs * kTile + kWarp; }
};

struct FusedArguments {
  WalkArguments walk;
  FusedSweep sweep;
  RowLayout layout;
};

// Multiply-adds need the registers of a second input for their operands.
template <class Math>
constexpr int kFusedInputs = Math::kCapability >= 80 ? 2 : 1;

template <class Math, bool Shallow>
struct FusedKernel : Bounds<kWalkWarps<Math, Shallow> * kWarp, 1, Math::kCapability> {
  using T = typename Math::Real;
  static constexpr int kInputs = kFusedInputs<Math>, kRows = kInputs * kTile,
                       kEntry = RowLayout::entry_pitch(kInputs);

  HCAPS_DEVICE static void run(const FusedArguments& arguments) {
    const FusedSweep& sweep = arguments.sweep;
    const RowLayout& layout = arguments.layout;
    const QuadTeam team{layout.team};
    const int shift = layout.team.shift, members = 1 << shift, rank = threadIdx.x & (members - 1);
    const int j = warp_index(), slot = (j >> shift) * kEntry + (j & (members - 1)) * layout.member_pitch;
    Walk<Math, kInputs, Shallow> walk(arguments.walk, static_cast<const T*>(sweep.couplings), slot);
    const Lane& lane = walk.lane;
    const int own_logit = kept_if_room<T>(slot + lane.index),
              own_factors = kept_if_room<T>(slot + 4 * lane.g);
    const int own_row = kept_if_room<T>(rank * layout.member_pitch + (threadIdx.x >> shift));
    const int entries = keep_if_room((arguments.walk.shape.outputs - rank + members - 1) >> shift);
    T* plane = static_cast<T*>(sweep.plane);

    T probe[4][4], sums[4][4] = {};
    walk.load_capsules(probe, static_cast<const T*>(sweep.probe));
    int left = walk.inputs;
    HCAPS_UNROLL_BY(1)
    do {
      HCAPS_TALLY;
      T votes[kInputs][4][4];
      walk.whole_votes(votes);
      unrolled<kInputs>([&](int n) {
        Quad<T> dots{};
        walk.add_dots(dots, votes[n], probe);
        write_memory(walk.spare(own_logit) + n * kTile, walk.finish_dots(dots));
      });
      __syncthreads();
      HCAPS_UNROLL_BY(1)
      for (int row = j * kWarp >> shift, at = own_row; row < kRows;
           row += layout.turn_rows, at += layout.turn_rows * sizeof(T)) {
        HCAPS_TALLY;
        couple(sweep, team, entries, walk.spare(at), walk.staged_plane(at));
      }
      __syncthreads();
      unrolled<kInputs>([&](int n) {
        walk.add_scaled(sums, votes[n], load_packet<4>(walk.spare(own_factors) + n * kTile));
      });
      walk.store_plane(plane, sweep.plane ? left : 0);
      plane = moved(plane, arguments.walk.grid.next_plane);
    } while ((left -= kInputs) > 0);
    walk.store_partial_sums(static_cast<T*>(sweep.partial_sums), sums);
  }

  HCAPS_DEVICE static void couple(const FusedSweep& sweep, const QuadTeam& team, int entries, T* logits,
                                  const T* couplings) {
    const auto read = [&](T(&values)[4], const T* source, T absent) {
      unrolled<4>(
          [&](int k) { values[k] = k == 0 || k < entries ? read_memory(source + k * kEntry) : absent; });
    };
    T values[4];
    if (sweep.couplings) {
      HCAPS_TALLY;
      T probabilities[4];
      read(values, logits, 0);
      read(probabilities, couplings, 0);
      softmax_backward_in_place(team, values, probabilities);
    } else {
      HCAPS_TALLY;
      read(values, logits, minus_infinity<T>());
      softmax_in_place(team, values, sweep.leaky);
    }
    unrolled<4>([&](int k) {
      if (k == 0 || k < entries) {
        write_memory(logits + k * kEntry, values[k]);
      }
    });
  }
};

int fused_inputs(const DensePlan& plan) {
  int inputs;
  with_math(plan.arithmetic, [&](auto math) { inputs = kFusedInputs<decltype(math)>; });
  return inputs;
}

WalkGrid fused_grid(const DenseContext& context, bool is_backward) {
  const int inputs = fused_inputs(context.plan), size = RowLayout(inputs, context.shape.outputs).size;
  return walk_grid(context, inputs, context.shape.outputs, walk_warps(context), is_backward ? size : 0, size);
}

}  // namespace

int fused_chunks(const DenseContext& context, bool is_backward) {
  return fused_grid(context, is_backward).chunks;
}

void fused_sweep(const DenseContext& context, Operands operands, const FusedSweep& sweep) {
  const FusedArguments arguments{{context.shape, fused_grid(context, sweep.couplings), operands},
                                 sweep,
                                 RowLayout(fused_inputs(context.plan), context.shape.outputs)};
  with_walk(context, [&](auto math, auto shallow) {
    launch_walk<FusedKernel<decltype(math), decltype(shallow)::value>>(context, arguments);
  });
}

}  // namespace hcaps::cuda
