// A sweep in a pair of kernels, for more outputs than a block has warps. The softmax's row of one (input,
// sample) then spans several blocks, each with a warp for every one of its outputs. Both kernels work out the
// agreements l, which is cheaper than writing and reading a plane of them.
//
//              the first writes, over a block's j       the second merges those, and has
//   forward    top = max l, sum = Σ exp(l - top)        c = exp(l - top) / sum
//   backward   sum = Σ c l                              grad_l = c (l - sum)
//
// The second also writes its plane and transforms it. Both must get the same bits for l, or a coupling that
// is exactly 1 would not come out so.
#include "dynamic/cuda/paired.h"
#include "softmax/cuda/rows.cuh"
#include "votes/cuda/walk.cuh"

namespace hcaps::cuda {
namespace {

struct PairedArguments {
  WalkArguments walk;
  FusedSweep sweep;
  void* summaries;  // [input][block of outputs][sum, then in a forward pass top][sample]
  unsigned block_summaries;
  Index input_summaries;
  int part_bytes;  // of a half of the first kernel's spare room, or of one of the second's tables
};

// A deep walk holds the votes of all its inputs, and multiply-adds need registers for their operands.
template <class Math, bool Shallow>
constexpr int kPairedInputs = (Math::kCapability >= 80 ? 2 : 1) * (Shallow ? 2 : 1);

// Only the kernels with a single tensor-core product have registers for more warps.
template <class Math, bool Shallow>
using PairedBounds =
    Bounds<kWalkWarps<Math, Shallow && Math::kCapability >= 80 && !std::is_same_v<Math, Tf32<true>>> * kWarp,
           1, Math::kCapability>;

// Advances through the next group, and calls body(n, the votes of its input n, the agreement of the lane's
// sample).
template <class Math, int Inputs, bool Shallow, class Tile, class Body>
HCAPS_DEVICE void each_agreement(Walk<Math, Inputs, Shallow>& walk, const Tile& probe, Body body) {
  Tile votes[Inputs];
  Shallow ? walk.advance() : walk.whole_votes(votes);
  unrolled<Inputs>([&](int n) {
    if (Shallow) {
      walk.step_votes(votes[n], n);
    }
    Quad<typename Math::Real> dots{};
    walk.add_dots(dots, votes[n], probe);
    body(n, votes[n], walk.finish_dots(dots));
  });
}

// The warps leave a group's terms in the spare room, as [warp][input][sample]. In the next turn, whose
// barrier serves for this too, warp n sums up input n. So the room has two halves.
template <class Math, bool Shallow>
struct SummaryKernel : PairedBounds<Math, Shallow> {
  using T = typename Math::Real;
  static constexpr int kInputs = kPairedInputs<Math, Shallow>, kWarpTerms = kInputs * kTile;

  HCAPS_DEVICE static void run(const PairedArguments& arguments) {
    const WalkGrid& grid = arguments.walk.grid;
    const FusedSweep& sweep = arguments.sweep;
    const int warp = warp_index();
    Walk<Math, kInputs, Shallow> walk(arguments.walk, static_cast<const T*>(sweep.couplings),
                                      warp * kWarpTerms);
    const int own_term = kept_if_room<T>(warp * kWarpTerms + walk.lane.index);
    const int outputs = least(grid.warps, arguments.walk.shape.outputs - walk.column_block * grid.warps);
    T* summary = static_cast<T*>(arguments.summaries) +
                 (walk.first_input + warp) * arguments.input_summaries +
                 Index{walk.column_block} * arguments.block_summaries + (walk.first_sample + walk.lane.index);

    T probe[4][4];
    walk.load_capsules(probe, static_cast<const T*>(sweep.probe));
    HCAPS_UNROLL_BY(1)
    for (int done = 0, half = 0; done < walk.inputs + kInputs; done += kInputs) {
      HCAPS_TALLY;
      if (done < walk.inputs) {
        HCAPS_TALLY;
        each_agreement(walk, probe, [&](int n, const auto&, T term) {
          if (sweep.couplings) {
            term *= read_memory(walk.staged_plane(own_term) + n * kTile);
          }
          write_memory(walk.spare(half + own_term) + n * kTile, term);
        });
      } else {
        __syncthreads();
      }
      half = arguments.part_bytes - half;
      if (warp < kInputs && done > 0 && done - kInputs + warp < walk.inputs) {
        HCAPS_TALLY;
        summarise(arguments, walk.spare(half) + threadIdx.x, outputs, summary);
        summary += kInputs * arguments.input_summaries;
      }
    }
  }

  HCAPS_DEVICE static void summarise(const PairedArguments& arguments, const T* terms, int count,
                                     T* summary) {
    constexpr int kMost = SummaryKernel::kMaxThreads / kWarp;
    T values[kMost], sum = 0;
    const auto read = [&](T absent) {
      unrolled<kMost>([&](int k) { values[k] = k < count ? read_memory(terms + k * kWarpTerms) : absent; });
    };
    if (arguments.sweep.couplings) {
      HCAPS_TALLY;
      read(0);
      unrolled<kMost>([&](int k) { sum += values[k]; });
    } else {
      HCAPS_TALLY;
      read(minus_infinity<T>());
      T top = values[0];
      unrolled<kMost - 1>([&](int k) { top = Larger{}(top, values[k + 1]); });
      const T shift = finite_shift(top);
      unrolled<kMost>([&](int k) { sum += exponential(values[k] - shift); });
      write_memory(summary + arguments.walk.shape.output_plane, top);
    }
    write_memory(summary, sum);
  }
};

// Each warp merges the summaries of four inputs at once, with four samples a lane. That fills tables
// [input][sample] in the spare room for several turns: one of what to take from l, and in a forward pass one
// of 1 / sum.
constexpr int kMergedInputs = 4;

template <class Math, bool Shallow>
struct CoupledTransformKernel : PairedBounds<Math, Shallow> {
  using T = typename Math::Real;
  static constexpr int kInputs = kPairedInputs<Math, Shallow>;

  HCAPS_DEVICE static void run(const PairedArguments& arguments) {
    const FusedSweep& sweep = arguments.sweep;
    const int slot = warp_index() * kInputs * kTile;
    Walk<Math, kInputs, Shallow> walk(arguments.walk, static_cast<const T*>(sweep.couplings), slot);
    const Lane& lane = walk.lane;
    T* target = static_cast<T*>(sweep.plane) + (walk.first_sample + lane.index) +
                arguments.walk.shape.plane_at(walk.first_input, walk.output);

    T probe[4][4], sums[4][4] = {};
    walk.load_capsules(probe, static_cast<const T*>(sweep.probe));
    HCAPS_UNROLL_BY(1)
    for (int left = walk.inputs; left > 0;) {
      HCAPS_TALLY;
      __syncthreads();  // the last turn has read the tables, and the next one's barrier precedes its reads
      fill_tables(arguments, walk, left);
      int row = 0;
      HCAPS_UNROLL_BY(1)
      do {
        HCAPS_TALLY;
        const T *shifts, *factors;
        const int unwritten = sweep.plane && walk.writes ? left : 0;
        each_agreement(walk, probe, [&](int n, const auto& votes, T agreement) {
          if (n == 0) {  // now that the walk has advanced
            shifts = walk.spare(row) + lane.index;
            factors = sweep.couplings ? walk.staged_plane(0) + (slot + lane.index)
                                      : moved(shifts, arguments.part_bytes);
          }
          const T shifted = agreement - read_memory(shifts + n * kTile);
          const T value =
              (sweep.couplings ? shifted : exponential(shifted)) * read_memory(factors + n * kTile);
          if (n < unwritten) {
            write_memory(target, value);
          }
          target += arguments.walk.shape.input_plane;
          walk.add_scaled(sums, votes, share_across_quad(value));
        });
        row += kInputs * kTile * sizeof(T), left -= kInputs;
      } while (left > 0 && row < arguments.part_bytes);
    }
    walk.store_partial_sums(static_cast<T*>(sweep.partial_sums), sums);
  }

  // From the first of the `left` inputs on. Past the last of them, the tables' numbers are finite.
  HCAPS_DEVICE static void fill_tables(const PairedArguments& arguments,
                                       const Walk<Math, kInputs, Shallow>& walk, int left) {
    const int input = threadIdx.x / 8, blocks = input < left ? int(arguments.walk.grid.column_blocks) : 0;
    const T* summaries = static_cast<const T*>(arguments.summaries) +
                         (walk.first_input + walk.inputs - left + input) * arguments.input_summaries +
                         (walk.first_sample + threadIdx.x % 8 * 4);
    Quad<T> shift, factor;
    if (arguments.sweep.couplings) {
      HCAPS_TALLY;
      shift = sum_parts<4>(summaries, arguments.block_summaries, blocks);
    } else {
      HCAPS_TALLY;
      merge_softmax(arguments, summaries, blocks, shift, factor);
      store_packet(walk.spare(arguments.part_bytes) + 4 * threadIdx.x, factor);
    }
    store_packet(walk.spare(0) + 4 * threadIdx.x, shift);
  }

  HCAPS_DEVICE static void merge_softmax(const PairedArguments& arguments, const T* summaries, int blocks,
                                         Quad<T>& shift, Quad<T>& factor) {
    constexpr int kBatch = 2;  // of blocks whose loads are in flight together
    const auto filled = [](T value) { return Quad<T>{{value, value, value, value}}; };
    const bool leaky = arguments.sweep.leaky;
    Quad<T> top = filled(leaky ? 0 : minus_infinity<T>()), sum = filled(leaky);
    HCAPS_UNROLL_BY(1)
    for (; blocks > 0; blocks -= kBatch) {
      HCAPS_TALLY;
      Quad<T> sums[kBatch], tops[kBatch];
      unrolled<kBatch>([&](int k) {
        sums[k] = filled(0), tops[k] = filled(minus_infinity<T>());
        if (k < blocks) {
          sums[k] = load_packet<4>(summaries);
          tops[k] = load_packet<4>(summaries + arguments.walk.shape.output_plane);
        }
        summaries += arguments.block_summaries;
      });
      unrolled<4>([&](int b) {
        const T earlier = top[b];
        unrolled<kBatch>([&](int k) { top[b] = Larger{}(top[b], tops[k][b]); });
        const T common = finite_shift(top[b]);
        sum[b] *= exponential(earlier - common);
        unrolled<kBatch>([&](int k) { sum[b] += sums[k][b] * exponential(tops[k][b] - common); });
      });
    }
    unrolled<4>([&](int b) { shift[b] = finite_shift(top[b]), factor[b] = reciprocal_or_zero(sum[b]); });
  }
};

struct PairedGrids {
  WalkGrid summary, transform;
};

// Both kernels cut the outputs alike. Fewer blocks have fewer summaries, so they are the fewest that fit, or
// more if those keep a fifth more warps at work on a multiprocessor.
PairedGrids paired_grids(const DenseContext& context, bool is_backward) {
  int group, most;
  with_walk(context, [&](auto math, auto shallow) {
    using Kernel = SummaryKernel<decltype(math), decltype(shallow)::value>;
    group = Kernel::kInputs, most = Kernel::kMaxThreads / kWarp;
  });
  PairedGrids best;
  int best_resident = 0;
  for (int limit = most; limit >= most / 2 && 5 * most >= 6 * best_resident; limit--) {
    const int warps = warps_for(context.shape, limit), terms = warps * group * kTile;
    const int plane = is_backward ? terms : 0, table = (2 - is_backward) * warps * kMergedInputs * kTile;
    const PairedGrids grids{walk_grid(context, group, warps, most, plane, 2 * terms),
                            walk_grid(context, group, warps, most, plane, table)};
    const int bytes = larger(grids.summary.shared_bytes, grids.transform.shared_bytes);
    const int resident = warps * smaller(most / warps, context.device.blocks_that_fit(bytes));
    if (bytes <= context.device.shared_per_block && warps >= group && 5 * resident >= 6 * best_resident) {
      best = grids, best_resident = resident;
    }
  }
  return best;
}

PairedArguments paired_arguments(const DenseContext& context, const WalkGrid& grid, bool is_backward) {
  PairedArguments arguments{{context.shape, grid}};
  arguments.block_summaries = (2 - is_backward) * context.shape.output_plane;
  arguments.input_summaries = Index{grid.column_blocks} * arguments.block_summaries;
  return arguments;
}

}  // namespace

int paired_chunks(const DenseContext& context, bool is_backward) {
  return paired_grids(context, is_backward).transform.chunks;
}

Index summaries_size(const DenseContext& context, bool is_backward) {
  const WalkGrid grid = paired_grids(context, is_backward).summary;
  return context.shape.inputs * paired_arguments(context, grid, is_backward).input_summaries;
}

void paired_sweep(const DenseContext& context, Operands operands, const FusedSweep& sweep, void* summaries) {
  const PairedGrids grids = paired_grids(context, sweep.couplings);
  PairedArguments arguments = paired_arguments(context, grids.summary, sweep.couplings);
  arguments.walk.operands = operands, arguments.sweep = sweep, arguments.summaries = summaries;
  with_walk(context, [&](auto math, auto shallow) {
    arguments.part_bytes = grids.summary.first_stage / 2;
    launch_walk<SummaryKernel<decltype(math), decltype(shallow)::value>>(context, arguments);
    arguments.walk.grid = grids.transform;
    arguments.part_bytes = grids.transform.first_stage / (sweep.couplings ? 1 : 2);
    launch_walk<CoupledTransformKernel<decltype(math), decltype(shallow)::value>>(context, arguments);
  });
}

}  // namespace hcaps::cuda
