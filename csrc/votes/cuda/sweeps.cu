// The agreement and the transform, each one walk over the weights.
#include "votes/cuda/products.h"
#include "votes/cuda/walk.cuh"

namespace hcaps::cuda {
namespace {

// Two blocks of this many warps fit the shared memory of every GPU since Ampere.
constexpr int kMostWarps = 8, kMostWarpsWithoutPlane = 10;

// Multiply-adds need the registers of more inputs for their operands.
template <class Math>
constexpr int kGroup = Math::kCapability >= 80 ? 4 : 2;

struct AgreementArguments {
  WalkArguments walk;
  const void* capsules;
  Operands other;
  void* plane;
};

// Writes each group's dots to the plane. The warp with a capsule's first slice adds up the others.
template <class Math, int Inputs, bool Shallow>
class PlaneWriter {
  using T = typename Math::Real;

 public:
  HCAPS_DEVICE PlaneWriter(const Walk<Math, Inputs, Shallow>& walk, const AgreementArguments& arguments)
      : walk_(walk),
        shape_(arguments.walk.shape),
        target_(static_cast<T*>(arguments.plane) + shape_.plane_at(walk.first_input, walk.output) +
                (walk.first_sample + walk.lane.index)),
        unwritten_(walk.writes && walk.column == walk.output * shape_.slices ? walk.inputs : 0) {}

  HCAPS_DEVICE void write(const Quad<T> (&dots)[Inputs]) {
    T sums[Inputs];
    unrolled<Inputs>([&](int n) { sums[n] = walk_.finish_dots(dots[n]); });
    if (shape_.slices > 1) {
      HCAPS_TALLY;
      T* slots = walk_.spare(0) + walk_.warp * Inputs * kTile + walk_.lane.index;
      unrolled<Inputs>([&](int n) { write_memory(slots + n * kTile, sums[n]); });
      __syncthreads();
      HCAPS_UNROLL_BY(1)
      for (int slice = 1; unwritten_ > 0 && slice < shape_.slices; slice++) {
        HCAPS_TALLY;
        unrolled<Inputs>([&](int n) { sums[n] += read_memory(slots + (slice * Inputs + n) * kTile); });
      }
    }
    unrolled<Inputs>([&](int n) {
      if (n < unwritten_) {
        write_memory(target_, sums[n]);
      }
      target_ += shape_.input_plane;
    });
    unwritten_ -= Inputs;
  }

 private:
  const Walk<Math, Inputs, Shallow>& walk_;
  const DenseShape& shape_;
  T* target_;
  int unwritten_;
};

// More warps leave each fewer registers: too few for a deep walk, and for an agreement that has three
// products or keeps its copies there.
template <class Math, bool MoreWarps, bool MoreWarpsWithCopies = MoreWarps>
using SweepBounds = Bounds<(MoreWarps ? kMostWarpsWithoutPlane : kMostWarps) * kWarp,
                           sizeof(typename Math::Real) == 4 ? 2 : 1, Math::kCapability,
                           (MoreWarpsWithCopies ? kMostWarpsWithoutPlane : kMostWarps) * kWarp>;

template <class Math, bool Shallow>
struct AgreementKernel : SweepBounds<Math, Shallow && !std::is_same_v<Math, Tf32<true>>, false> {
  using T = typename Math::Real;
  static constexpr int kInputs = kGroup<Math>;

  HCAPS_DEVICE static void run(const AgreementArguments& arguments) {
    Walk<Math, kInputs, Shallow> walk(arguments.walk, nullptr, 0);
    PlaneWriter writer(walk, arguments);
    T probe[4][4], votes[4][4];
    walk.load_capsules(probe, static_cast<const T*>(arguments.capsules));
    HCAPS_UNROLL_BY(1)
    for (int done = 0; done < walk.inputs; done += kInputs) {
      HCAPS_TALLY;
      Quad<T> dots[kInputs] = {};
      int step = 0;
      HCAPS_UNROLL_BY(1)
      do {
        HCAPS_TALLY;
        walk.advance();
        unrolled<kInputs>([&](int n) {
          walk.step_votes(votes, n);
          walk.add_dots(dots[n], votes, probe);
        });
      } while (++step < walk.steps());
      writer.write(dots);
    }
  }
};

// The other votes come straight from global memory, unless they are the same ones.
template <class T>
struct VoteAgreementKernel : SweepBounds<Plain<T>, false> {
  static constexpr int kInputs = 2;

  HCAPS_DEVICE static void run(const AgreementArguments& arguments) {
    const DenseShape& shape = arguments.walk.shape;
    const Operands &own = arguments.walk.operands, &other = arguments.other;
    Walk<Plain<T>, kInputs, false> walk(arguments.walk, nullptr, 0);
    PlaneWriter writer(walk, arguments);
    HCAPS_UNROLL_BY(1)
    for (int done = 0; done < walk.inputs; done += kInputs) {
      HCAPS_TALLY;
      T votes[kInputs][4][4], probe[4][4];
      Quad<T> dots[kInputs] = {};
      walk.whole_votes(votes);
      unrolled<kInputs>([&](int n) {
        if (other.u == own.u && other.weight == own.weight) {
          return walk.add_dots(dots[n], votes[n], votes[n]);
        }
        const int i = walk.first_input + least(done + n, walk.inputs - 1);
        const T* u = static_cast<const T*>(other.u);
        const T* weight = static_cast<const T*>(other.weight) + shape.weight_at(i, walk.column);
        dot_rows(
            probe, shape.depth,
            [&](int b) {
              return u + shape.u_at(least(walk.first_sample + 4 * walk.lane.g + b, shape.batch - 1), i);
            },
            [&](int k) { return weight + (2 * walk.lane.t + k % 2 + k / 2 * 8) * shape.depth; });
        walk.add_dots(dots[n], votes[n], probe);
      });
      writer.write(dots);
    }
  }
};

struct TransformArguments {
  WalkArguments walk;
  const void* plane;
  double constant;
  void* partial_sums;
};

template <class Math, bool Shallow>
struct TransformKernel : SweepBounds<Math, Shallow> {
  using T = typename Math::Real;
  static constexpr int kInputs = kGroup<Math>;

  HCAPS_DEVICE static void run(const TransformArguments& arguments) {
    const int slot = warp_index() * kInputs * kTile;
    Walk<Math, kInputs, Shallow> walk(arguments.walk, static_cast<const T*>(arguments.plane), slot);
    const int own_factors = kept_if_room<T>(slot + 4 * walk.lane.g);
    const T constant = arguments.constant;
    Quad<T> factors{{constant, constant, constant, constant}};
    T sums[4][4] = {};
    HCAPS_UNROLL_BY(1)
    for (int stages = (walk.inputs + kInputs - 1) / kInputs * walk.steps(); stages > 0; stages--) {
      HCAPS_TALLY;
      walk.advance();
      unrolled<kInputs>([&](int n) {
        if (arguments.plane) {
          factors = load_packet<4>(walk.staged_plane(own_factors) + n * kTile);
        }
        walk.add_step_votes(sums, factors, n);
      });
    }
    walk.store_partial_sums(static_cast<T*>(arguments.partial_sums), sums);
  }
};

WalkGrid transform_grid(const DenseContext& context, bool has_plane) {
  int group;
  with_math(context.plan.arithmetic, [&](auto math) { group = kGroup<decltype(math)>; });
  const int warps =
      warps_for(context.shape, has_plane || !is_shallow(context) ? kMostWarps : kMostWarpsWithoutPlane);
  return walk_grid(context, group, warps, walk_warps(context), has_plane ? warps * group * kTile : 0, 0);
}

template <class Kernel>
void launch_agreement(const DenseContext& context, Operands operands, const void* capsules, Operands other,
                      void* plane) {
  const int most = Kernel::max_threads(context.device.copies_take_registers()) / kWarp;
  const int warps = warps_for(context.shape, context.shape.slices > 1 ? kMostWarps : most);
  const int spare = context.shape.slices > 1 ? warps * Kernel::kInputs * kTile : 0;
  const WalkGrid grid = walk_grid(context, Kernel::kInputs, warps, most * Kernel::kMinBlocks, 0, spare);
  launch_walk<Kernel>(context, AgreementArguments{{context.shape, grid, operands}, capsules, other, plane});
}

}  // namespace

void agree(const DenseContext& context, Operands operands, const void* capsules, void* plane) {
  with_walk(context, [&](auto math, auto shallow) {
    launch_agreement<AgreementKernel<decltype(math), decltype(shallow)::value>>(context, operands, capsules,
                                                                                {}, plane);
  });
}

void agree_with_votes(const DenseContext& context, Operands operands, Operands other, void* plane) {
  with_real(context.plan.is_double(), [&](auto real) {
    launch_agreement<VoteAgreementKernel<decltype(real)>>(context, operands, nullptr, other, plane);
  });
}

int transform_chunks(const DenseContext& context, bool has_plane) {
  return transform_grid(context, has_plane).chunks;
}

void transform(const DenseContext& context, Operands operands, const void* plane, double constant,
               void* partial_sums) {
  const TransformArguments arguments{
      {context.shape, transform_grid(context, plane), operands}, plane, constant, partial_sums};
  with_walk(context, [&](auto math, auto shallow) {
    launch_walk<TransformKernel<decltype(math), decltype(shallow)::value>>(context, arguments);
  });
}

}  // namespace hcaps::cuda
