// The schedule's steps for a matrix for each (input, output) pair, with a tile of samples in the lanes.
#include "dynamic/cpu/activate.h"
#include "dynamic/cpu/dense_gradients.h"
#include "dynamic/cpu/dense_sweep.h"
#include "dynamic/cpu/forms.h"
#include "dynamic/schedule.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

template <class T, int Width>
class DenseSteps {
  static constexpr int kTile = Width * kLanes<T>;
  using Capsule = CapsuleSteps<T, kTile>;

 public:
  static void run(const Problem& problem, int threads, const Allocator& allocate) {
    DenseSteps steps(problem, threads, allocate);
    problem.is_backward() ? run_backward(problem, steps) : run_forward(problem, steps);
  }

  void sweep(int r) const { DenseSweep<T, Width>(buffers_, r).run(); }
  void sweep_backward(int r) const { sweep(r); }
  void gradients() const { DenseGradients<T, Width>(buffers_).run(); }

  void activate(int r) const { each_capsule(&Capsule::activate, r, true); }
  void activate_backward(int r) const { each_capsule(&Capsule::activate_backward, r, r < problem_.last()); }

  void write_coupling() const {
    write_sum("coupling", problem_.coupling, buffers_.history.couplings(problem_.last()), 1);
  }

  // Iteration 0's plane is no term of the other gradients, so it can take the sum.
  void write_grad_logits() const {
    write_sum("logits gradient", problem_.grad_logits, buffers_.history.grad_logits(0), problem_.iterations);
  }

 private:
  DenseSteps(const Problem& problem, int threads, const Allocator& allocate)
      : problem_(problem), buffers_(problem, threads, allocate) {}

  // Of `count` planes that follow one another.
  void write_sum(const char* name, const Tensor& target, T* planes, int count) const {
    const Pieces& chunks = buffers_.tiling.chunks;
    parallel_for(name, buffers_.threads, buffers_.tiles() * chunks.count(), [&](Index task, int) {
      const Piece piece{task / chunks.count(), chunks[task % chunks.count()]};
      T* sum = planes + buffers_.plane_at(piece);
      add_up(sum, buffers_.plane_at(0, piece.group.size()), count, buffers_.plane_at(buffers_.tiles(), 0));
      write_tile(buffers_.tiling.window(target, problem_.outputs, piece), sum, Width);
    });
  }

  // Takes each capsule of each tile through a step, with the chunks' partial sums added up in order.
  void each_capsule(void (Capsule::*step)(int, T*) const, int r, bool has_partial_sums) const {
    const Index chunks = has_partial_sums ? buffers_.tiling.chunks.count() : 0;
    const Index size = buffers_.capsule_at(0, 1);
    const Pieces pieces{buffers_.tiles() * problem_.outputs, ceil_div(8, chunks + 1)};
    parallel_for("activation", buffers_.threads, pieces.count(), [&](Index task, int) {
      for (Index capsule = pieces[task].begin; capsule < pieces[task].end; capsule++) {
        T* pending = buffers_.partial_sums + capsule * size;
        add_up(pending, size, chunks, buffers_.capsules_size());
        const Index tile = capsule / problem_.outputs, j = capsule % problem_.outputs;
        (Capsule{problem_, buffers_.history, tile * kTile, j, 1, capsule * size}.*step)(r, pending);
      }
    });
  }

  const Problem& problem_;
  const DenseBuffers<T, Width> buffers_;
};

}  // namespace

void route_in_tiles(const Problem& problem, int threads, const Allocator& allocate) {
  run_in_tiles<DenseSteps>(problem.u.dtype, problem.batch, problem, threads, allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
