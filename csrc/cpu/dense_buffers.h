// The dense form's memory on the CPU. The samples of a tile are the last axis of every buffer:
//   packed u [tile][i][d]     planes [tile][i][j]     capsules [tile][j][e]
#pragma once

#include "common/history.h"
#include "cpu/copies.h"
#include "cpu/dense_plan.h"
#include "cpu/tasks.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class Products>
struct DenseBuffers {
  using T = typename Products::Real;
  static constexpr int kTile = Products::kTile;

  // Each thread's own, for one group of inputs.
  struct Scratch {
    T *weights, *plane, *inputs;
    T *input_rows, *grad_vote, *grad_weights;
    Term<T>* terms;
  };

  const Problem& problem;
  const Products products;
  const int threads;
  const DensePlan plan;
  History<T> history;
  T *packed, *prior;
  T* partial_sums;          // capsules, for each chunk
  T* partial_grad_weights;  // for each run of tiles, if there are several

  DenseBuffers(const Problem& problem, int threads, const Allocator& allocate)
      : problem(problem),
        products(problem.in_dim, problem.out_dim),
        threads(threads_for(double(round_up(problem.batch, kTile)) * problem.weight_count(), threads)),
        plan(problem, kTile, this->threads) {
    lay_out(problem, allocate, [&](Arena& kept, Arena& workspace) {
      const bool backward = problem.is_backward();
      const Index plane_size = plane_at(plan.tiles, 0), runs = plan.gradient_tiles.count();
      packed = kept.take<T>(packed_at(plan.tiles, 0));
      history.carve(problem, plane_size, capsules_size(), problem.over_inputs || problem.masks_late(), kept,
                    workspace);
      prior = !backward && problem.has_prior() ? workspace.take<T>(plane_size) : nullptr;
      partial_sums = workspace.take<T>(plan.chunks.count() * capsules_size());
      partial_grad_weights =
          problem.grad_weight && runs > 1 ? workspace.take<T>(runs * problem.weight_count()) : nullptr;

      Arena one_thread;
      carve_scratch(one_thread);
      scratch_bytes_ = one_thread.used();
      const Index most_tasks = plan.groups.count() * plan.tiles;
      scratch_ = workspace.take<char>(smaller(this->threads, most_tasks) * scratch_bytes_);
    });
  }

  Index matrix_size() const { return Index{products.in_dim()} * products.out_dim(); }
  Index input_weights() const { return problem.outputs * matrix_size(); }
  Index capsules_size() const { return capsule_at(plan.tiles, 0); }
  Index samples_in(Index tile) const { return smaller(kTile, problem.batch - tile * kTile); }

  Index packed_at(Index tile, Index i) const {
    return (tile * problem.inputs + i) * products.in_dim() * kTile;
  }
  Index plane_at(Index tile, Index i, Index j = 0) const {
    return ((tile * problem.inputs + i) * problem.outputs + j) * kTile;
  }
  Index capsule_at(Index tile, Index j) const {
    return (tile * problem.outputs + j) * products.out_dim() * kTile;
  }

  Scratch scratch(int thread) const {
    Arena arena(reinterpret_cast<std::uintptr_t>(scratch_ + thread * scratch_bytes_));
    return carve_scratch(arena);
  }

  // The matrices of a group: in place, or widened from half precision.
  const T* weights(Range group, const Scratch& scratch) const {
    const Index offset = group.begin * input_weights();
    if (problem.weight.dtype == kDtypeOf<T>) return static_cast<const T*>(problem.weight.data) + offset;
    read_row(scratch.weights, problem.weight, offset, group.size() * input_weights());
    return scratch.weights;
  }

  // Zeroes the padded inputs of a group in a buffer laid out like packed u.
  void clear_padding(T* rows, Index tile, Range group) const {
    if (!problem.input_mask) return;
    const int dim = products.in_dim();
    for (Index b = 0; b < samples_in(tile); b++) {
      for (Index i = 0; i < group.size(); i++) {
        if (problem.reads_input(tile * kTile + b, group.begin + i)) continue;
        for (int d = 0; d < dim; d++) rows[(i * dim + d) * kTile + b] = 0;
      }
    }
  }

 private:
  Scratch carve_scratch(Arena& arena) const {
    const Index group = plan.groups.step, padded = products.padded_in_dim();
    Scratch scratch{};
    scratch.weights = arena.take<T>(problem.weight.dtype == kDtypeOf<T> ? 0 : group * input_weights());
    scratch.plane = arena.take<T>(group * problem.outputs * kTile);
    scratch.inputs = arena.take<T>(group * products.in_dim() * kTile);
    if (!problem.is_backward()) return scratch;
    scratch.input_rows = arena.take<T>(group * kTile * padded);
    scratch.grad_vote = arena.take<T>(2 * products.out_dim() * kTile);
    scratch.grad_weights = arena.take<T>(group * problem.outputs * products.out_dim() * padded);
    scratch.terms = arena.take<Term<T>>(history.term_count());
    return scratch;
  }

  char* scratch_;
  Index scratch_bytes_;
};

}  // namespace hcaps::cpu::HCAPS_ISA
