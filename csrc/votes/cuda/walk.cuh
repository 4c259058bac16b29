// The walk over the weights, from which kernels that use votes are built. It forms
// votes[b, i, column] = W[i, column] u[b, i] in registers, a few inputs at a time.
//
// A block takes one tile of samples and one chunk of inputs; each warp takes one column. The next stage,
// which is one step of d of a group of inputs, is copied into shared memory while this one is used. u is
// fetched and rounded once for all warps. On a T4 the copies wait in registers meanwhile. Whatever lies past
// the batch or the chunk reads as zeros.
#pragma once

#include "votes/cuda/arithmetic.cuh"
#include "votes/cuda/products.h"

namespace hcaps::cuda {

// Walks in float have a second build for D <= 8, with less bookkeeping and registers for more warps.
inline bool is_shallow(const DenseContext& context) {
  return context.shape.steps == 1 && !context.plan.is_double();
}

// Calls body(math, whether the walk is shallow).
template <class Body>
void with_walk(const DenseContext& context, Body body) {
  with_math(context.plan.arithmetic, [&](auto math) {
    if constexpr (sizeof(typename decltype(math)::Real) == 4) {
      if (is_shallow(context)) {
        return body(math, std::true_type{});
      }
    }
    body(math, std::false_type{});
  });
}

// The warps that a multiprocessor has registers for.
template <class Math, bool Shallow>
constexpr int kWalkWarps = Shallow ? 20 : 64 / sizeof(typename Math::Real);

inline int walk_warps(const DenseContext& context) {
  int warps;
  with_walk(context,
            [&](auto math, auto shallow) { warps = kWalkWarps<decltype(math), decltype(shallow)::value>; });
  return warps;
}

// `keep` and `kept` for a walk. Where its copies take registers, it has none to spare for these.
template <class Integer>
HCAPS_DEVICE Integer keep_if_room(Integer value) {
  return copies_take_registers() ? value : sizeof(Integer) > 4 ? keep_wide(value) : keep(value);
}
template <class T>
HCAPS_DEVICE int kept_if_room(int count) {
  return keep_if_room<int>(count * sizeof(T));
}

struct WalkGrid {
  int warps;
  Divisor column_blocks;
  int chunk_inputs, chunks;
  // Spare room, then two stages of [u | each warp's weights | a plane].
  int first_stage, both_stages, plane_offset, shared_bytes;  // `both_stages` is the sum of their places
  // In bytes: to the next input's weights, and from a group's last step to the next group.
  Index input_weights, next_weights, next_u, next_plane;
};

// Whole capsules for each block, spread evenly.
inline int warps_for(const DenseShape& shape, int most) {
  return ceil_div(shape.outputs, ceil_div(shape.outputs, most / shape.slices)) * shape.slices;
}

// `plane_size` and `spare_size` count numbers of the arithmetic's type. A multiprocessor has registers for
// `resident_warps` of the kernel's warps.
inline WalkGrid walk_grid(const DenseContext& context, int group, int warps, int resident_warps,
                          int plane_size, int spare_size) {
  const DenseShape& shape = context.shape;
  const int real = element_bytes(context.plan.real()), element = element_bytes(context.plan.element());
  WalkGrid grid{warps, Divisor(ceil_div(shape.columns, warps))};
  grid.plane_offset = group * (kTile + warps * kSlice) * kStep * element + kTile / 4 * 16;
  const int stage_bytes = grid.plane_offset + plane_size * real;
  grid.first_stage = spare_size * real;
  grid.both_stages = 2 * grid.first_stage + stage_bytes;
  grid.shared_bytes = grid.first_stage + 2 * stage_bytes;
  grid.input_weights = shape.input_weights * element;
  grid.next_weights = group * grid.input_weights - (shape.depth - kStep) * element;
  grid.next_u = ((group - 1) * shape.depth + kStep) * element;
  grid.next_plane = group * shape.input_plane * real;

  // One full wave of blocks if that keeps most of the chip busy, else several. Chunks of 8 inputs or more
  // keep the partial sums under an eighth of the votes.
  const Index resident = clamp(resident_warps / warps, 1, context.device.blocks_that_fit(grid.shared_bytes));
  const Index wave = context.device.processors * resident,
              per_chunk = Index{shape.tiles} * grid.column_blocks;
  const bool one_wave = wave / per_chunk * per_chunk * 8 >= wave * 7;
  const Index wanted_chunks = larger(1, (one_wave ? wave : 4 * wave) / per_chunk);
  grid.chunk_inputs = larger(round_up(ceil_div(shape.inputs, wanted_chunks), group), 8);
  if (context.plan.arithmetic == Arithmetic::kTf32) {  // its sums stay in the tensor cores, which truncate
    grid.chunk_inputs = smaller(grid.chunk_inputs, round_up(1024 / shape.steps, group));
  }
  grid.chunks = ceil_div(shape.inputs, grid.chunk_inputs);
  return grid;
}

struct WalkArguments {
  DenseShape shape;
  WalkGrid grid;
  Operands operands;
};

template <class Kernel, class Arguments>
void launch_walk(const DenseContext& context, const Arguments& arguments) {
  const WalkGrid& grid = arguments.walk.grid;
  launch<Kernel>(Index{context.shape.tiles} * grid.column_blocks * grid.chunks, grid.warps * kWarp,
                 grid.shared_bytes, context.queue, arguments);
}

template <class Math, int Inputs, bool Shallow>
class Walk {
  using T = typename Math::Real;
  using Element = typename Math::Element;
  using At = Staged<Element>;
  static constexpr int kMatrix = kSlice * kStep, kWeights = At::template sample<Inputs>(kTile);
  // In copies of 16 bytes.
  static constexpr int kMatrixCopies = kSlice * At::kRowChunks, kSampleCopies = Inputs * At::kRowChunks,
                       kUCopies = kTile * kSampleCopies, kWeightCopies = Inputs * kMatrixCopies / kWarp;
  static constexpr int kNever = 0x7fffffff;

 public:
  using Tile = T[4][4];  // a lane's samples and e

  // If there is a `plane`, this warp's [input][sample] part of it is staged too, at `plane_slot`.
  HCAPS_DEVICE Walk(const WalkArguments& arguments, const T* plane, int plane_slot)
      : warp(warp_index()), shape_(arguments.shape), grid_(arguments.grid), plane_(plane), has_plane_(plane) {
    const auto [rest, tile] = shape_.tiles.split(blockIdx.x);  // neighbouring blocks read the same weights
    const auto [own_chunk, own_block] = grid_.column_blocks.split(rest);
    first_sample = tile * kTile;
    chunk = own_chunk, column_block = own_block;
    column = column_block * grid_.warps + warp;
    // Spare warps repeat the last column, to keep step at the barriers.
    writes = column < shape_.columns;
    column = writes ? column : shape_.columns - 1;
    output = shape_.slices.split(column).quotient;
    first_input = chunk * grid_.chunk_inputs;
    inputs = unfetched_ = least(grid_.chunk_inputs, shape_.inputs - first_input);

    const int input = lane.index / kMatrixCopies, e = lane.index / At::kRowChunks % kSlice;
    const int d = lane.index % At::kRowChunks * At::kChunk, warp_weights = kWeights + warp * Inputs * kMatrix;
    weight_ = static_cast<const Element*>(arguments.operands.weight) +
              shape_.weight_at(first_input + input, column) + (e * depth() + d);
    weight_slot_ = kept_if_room<Element>(warp_weights + input * kMatrix + At::weight(e, d));
    u_ = static_cast<const Element*>(arguments.operands.u) +
         shape_.u_at(first_sample + threadIdx.x / kSampleCopies, first_input + u_input()) + d;
    u_slot_ = u_slot(threadIdx.x);
    u_needs_ = keep_if_room(has_sample(threadIdx.x) ? u_input() : kNever);
    plane_at_ = keep_if_room(
        (shape_.plane_at(first_input + lane.index / 8, output) + (first_sample + lane.index % 8 * 4)) *
        sizeof(T));
    plane_slot_ = kept_if_room<T>(plane_slot + 4 * lane.index);
    own_u_ = kept_if_room<Element>(Math::template own_u<Inputs>(lane));
    own_weight_ = kept_if_room<Element>(warp_weights + Math::own_weight(lane));
    fetch_weights(grid_.first_stage);
    fetch_rest(grid_.first_stage);
    stage_ = grid_.both_stages - grid_.first_stage;
  }

  HCAPS_DEVICE int steps() const { return Shallow ? 1 : shape_.steps; }

  // Moves on to the next stage. All warps call this together, once for each step of each group.
  HCAPS_DEVICE void advance() {
    const int other = turn_to_next_stage();
    __syncthreads();
    if (unfetched_ > 0) {
      fetch_weights(other);
      fetch_rest(other);
    }
  }

  // This step's share of the votes of the group's input n.
  HCAPS_DEVICE void step_votes(Tile& votes, int n) const {
    Math::template votes<Inputs>(votes, shared_at<Element>(stage_ + own_u_) + n * kStep,
                                 shared_at<Element>(stage_ + own_weight_) + n * kMatrix);
  }

  // The same, with a factor for each sample, added to the sums.
  HCAPS_DEVICE void add_step_votes(Tile& sums, const Quad<T>& factors, int n) const {
    if constexpr (Math::kScalesInputs) {
      Math::template add_scaled_votes<Inputs>(sums, factors, shared_at<Element>(stage_ + own_u_) + n * kStep,
                                              shared_at<Element>(stage_ + own_weight_) + n * kMatrix);
    } else {
      Tile votes;
      step_votes(votes, n);
      add_scaled(sums, votes, factors);
    }
  }

  // Advances through the next group.
  HCAPS_DEVICE void whole_votes(Tile (&votes)[Inputs]) {
    advance_and([&](int n) { step_votes(votes[n], n); });
    HCAPS_UNROLL_BY(1)
    for (int step = 1; step < steps(); step++) {
      HCAPS_TALLY;
      advance_and([&](int n) {
        Tile more;
        step_votes(more, n);
        unrolled<16>([&](int k) { votes[n][k / 4][k % 4] += more[k / 4][k % 4]; });
      });
    }
  }

  // `offset` is in bytes.
  HCAPS_DEVICE const T* staged_plane(int offset) const {
    return shared_at<T>(stage_ + grid_.plane_offset + offset);
  }
  HCAPS_DEVICE static T* spare(int offset) { return shared_at<T>(offset); }

  // Copies this warp's part of a plane from the spare room, where it lies as in a stage. `plane` has moved on
  // by `next_plane` for each earlier group, and `count` of this one's inputs exist.
  HCAPS_DEVICE void store_plane(T* plane, int count) const {
    if (lane.index < 8 * least(count, Inputs)) {
      store_packet(moved(plane, plane_at_), load_packet<4>(spare(plane_slot_)));
    }
  }

  HCAPS_DEVICE void load_capsules(Tile& tile, const T* capsules) const {
    each_pair(capsules, [&](int b, int k, const T* source, bool present) {
      const auto pair = present ? load_packet<2>(source) : Packet<T, 2>{};
      tile[b][k] = pair[0], tile[b][k + 1] = pair[1];
    });
  }

  // Each chunk has capsules of its own.
  HCAPS_DEVICE void store_partial_sums(T* partial_sums, const Tile& sums) const {
    each_pair(partial_sums + chunk * shape_.capsules_size, [&](int b, int k, T* target, bool present) {
      if (present && writes) {
        store_packet(target, Packet<T, 2>{{sums[b][k], sums[b][k + 1]}});
      }
    });
  }

  HCAPS_DEVICE static void add_dots(Quad<T>& dots, const Tile& votes, const Tile& probe) {
    unrolled<16>([&](int n) { dots[n % 4] += votes[n % 4][n / 4] * probe[n % 4][n / 4]; });
  }
  // Over the column. The lane's index is the sample that it gets.
  HCAPS_DEVICE static T finish_dots(const Quad<T>& dots) {
    return add_across_quad(dots[0], dots[1], dots[2], dots[3]);
  }

  HCAPS_DEVICE static void add_scaled(Tile& sums, const Tile& votes, const Quad<T>& factors) {
    unrolled<16>([&](int n) { sums[n / 4][n % 4] += factors[n / 4] * votes[n / 4][n % 4]; });
  }

  const Lane lane;
  const int warp;
  int chunk, column_block, column, output, first_input, inputs, first_sample;
  bool writes;

 private:
  HCAPS_DEVICE int depth() const { return steps() * kStep; }
  HCAPS_DEVICE int u_input() const { return lane.index / At::kRowChunks % Inputs; }
  HCAPS_DEVICE bool has_sample(unsigned copy) const {
    return first_sample + int(copy / kSampleCopies) < shape_.batch;
  }
  HCAPS_DEVICE static int u_slot(unsigned copy) { return 16 * (copy + copy / (4 * kSampleCopies)); }

  // In a small block, a thread has more than one of u's copies.
  template <class Body>
  HCAPS_DEVICE void each_further_u(Body body) const {
    HCAPS_UNROLL_BY(1)
    for (int first = blockDim.x; first < kUCopies; first += blockDim.x) {
      HCAPS_TALLY;
      if (first + threadIdx.x < kUCopies) {
        body(first + threadIdx.x);
      }
    }
  }

  template <class Number, class Body>
  HCAPS_DEVICE void each_pair(Number* capsules, Body body) const {
    const int sample = first_sample + 4 * lane.g;
    capsules += shape_.capsule_at(sample, column) + 2 * lane.t;
    unrolled<4>([&](int b) {
      unrolled<2>([&](int half) { body(b, 2 * half, capsules + 8 * half, sample + b < shape_.batch); });
      capsules += shape_.sample_capsules;
    });
  }

  // A lane's copy k of the weights lies this many inputs and rows after its first.
  HCAPS_DEVICE static int weight_input(int k) { return k * kWarp / kMatrixCopies; }
  HCAPS_DEVICE static int weight_row(int k) { return k * kWarp / At::kRowChunks % kSlice; }
  HCAPS_DEVICE Element* weight_target(int stage, int k) const {
    return shared_at<Element>(stage + weight_slot_) + weight_input(k) * kMatrix + weight_row(k) * kStep;
  }
  HCAPS_DEVICE T* plane_target(int stage) const {
    return shared_at<T>(stage + grid_.plane_offset + plane_slot_);
  }
  HCAPS_DEVICE bool copies_plane() const { return has_plane_ && lane.index < 8 * Inputs; }

  // Completes this thread's copies into it, and returns the stage that it leaves.
  HCAPS_DEVICE int turn_to_next_stage() {
    const int other = stage_;
    stage_ = grid_.both_stages - stage_;
    unrolled<kWeightCopies>([&](int k) { weight_copies_[k].finish(weight_target(stage_, k)); });
    plane_copy_.finish(plane_target(stage_), copies_plane());
    u_copy_.finish(shared_at<Element>(stage_ + u_slot_), threadIdx.x < kUCopies);
    wait_for_copies();
    if constexpr (Math::kRoundsInPlace) {
      if (threadIdx.x < kUCopies) {
        Math::round_in_place(shared_at<float>(stage_ + u_slot_));
      }
      each_further_u([&](unsigned copy) { Math::round_in_place(shared_at<float>(stage_ + u_slot(copy))); });
    }
    return other;
  }

  // Advances, and calls products(n) for each input. A kernel that holds whole votes has registers for only
  // the weights' copies during those, so on a T4 the small rest is in flight during the kernel's other work.
  template <class Products>
  HCAPS_DEVICE void advance_and(Products products) {
    if (!copies_take_registers()) {
      advance();
      return unrolled<Inputs>(products);
    }
    const int other = turn_to_next_stage();
    if (unfetched_ > 0) {
      fetch_weights(other);
    }
    __syncthreads();  // also keeps ptxas from moving those loads behind the products
    unrolled<Inputs>(products);
    if (unfetched_ > 0) {
      fetch_rest(other);
    }
  }

  HCAPS_DEVICE void fetch_weights(int stage) {
    const Element* weight = weight_;
    unrolled<kWeightCopies>([&](int k) {
      if (k > 0 && weight_row(k) == 0) {
        weight = moved(weight, grid_.input_weights * ceil_div(kWarp, kMatrixCopies));
      }
      weight_copies_[k].start(weight_target(stage, k), weight + weight_row(k) * depth(),
                              weight_input(k) + lane.index / kMatrixCopies < unfetched_);
    });
  }

  HCAPS_DEVICE void fetch_rest(int stage) {
    plane_copy_.start(plane_target(stage), moved(plane_, plane_at_), lane.index < 8 * unfetched_,
                      copies_plane());
    u_copy_.start(shared_at<Element>(stage + u_slot_), u_, u_needs_ < unfetched_, threadIdx.x < kUCopies);
    // A T4 waits for these at once. Its multiprocessors have many such small blocks to turn to meanwhile.
    each_further_u([&](unsigned copy) {
      AsyncCopy further;
      Element* target = shared_at<Element>(stage + u_slot(copy));
      further.start(target, u_ + shape_.u_at((copy - threadIdx.x) / kSampleCopies, 0),
                    has_sample(copy) && u_input() < unfetched_);
      further.finish(target);
    });

    if (Shallow || ++step_ == shape_.steps) {
      step_ = 0, unfetched_ -= Inputs;
      weight_ = moved(weight_, grid_.next_weights), u_ = moved(u_, grid_.next_u),
      plane_ = moved(plane_, grid_.next_plane);
    } else {
      weight_ += kStep, u_ += kStep;
    }
  }

  const DenseShape& shape_;
  const WalkGrid& grid_;
  const T* plane_;
  const bool has_plane_;
  // Places in shared memory are in bytes.
  int stage_, own_u_, own_weight_;
  // This thread's next copies. That of u has a source while more inputs are unfetched than it needs.
  const Element *weight_, *u_;
  Index plane_at_;
  int weight_slot_, u_slot_, plane_slot_, u_needs_, unfetched_, step_ = 0;
  AsyncCopy weight_copies_[kWeightCopies], u_copy_;
  QuadCopy<T> plane_copy_;
};

}  // namespace hcaps::cuda
