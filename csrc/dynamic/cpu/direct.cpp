// The schedule's steps for given votes, or for weights shared by all inputs. A thread takes one sample
// through every iteration while it is in cache.
#include "dynamic/cpu/activate.h"
#include "dynamic/cpu/forms.h"
#include "dynamic/cpu/given_votes.h"
#include "dynamic/cpu/shared_weights.h"
#include "dynamic/schedule.h"
#include "softmax/cpu/lanes.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

template <class T, class Products>
class DirectSteps {
  using V = Vector<T>;
  using Sample = DirectSample<T>;
  using Capsules = CapsuleSteps<T, 1>;

  // Each thread's own.
  struct Scratch {
    T *plane, *pending;  // the first holds the prior, or a block of a gradient
    typename Products::Scratch products;

    Scratch(const Problem& problem, const History<T>& history, Arena& arena)
        : plane(arena.take<T>(Sample::plane_size(problem))),
          pending(arena.take<T>(Sample::capsules_size(problem))),
          products(problem, history, arena) {}
  };

 public:
  static void run(const Problem& problem, int threads, const Allocator& allocate) {
    const double sample_work = double(problem.inputs + problem.out_dim) * problem.outputs * problem.in_dim;
    threads = threads_for(problem.batch * sample_work, threads);
    History<T> history;
    typename Products::Common common;
    ThreadMemory memory;
    lay_out(problem, allocate, [&](Arena& kept, Arena& workspace) {
      history.carve(problem, problem.batch * Sample::plane_size(problem),
                    problem.batch * Sample::capsules_size(problem), true, kept, workspace);
      common.carve(problem, history, workspace);
      memory.carve(workspace, smaller(threads, problem.batch),
                   [&](Arena& arena) { Scratch(problem, history, arena); });
    });
    common.prepare(problem);

    const Pieces pieces{problem.batch, larger(1, problem.batch / (16 * threads))};
    const auto route_samples = [&](Index task, int thread) {
      Arena arena = memory.of(thread);
      const Scratch scratch(problem, history, arena);
      for (Index index = pieces[task].begin; index < pieces[task].end; index++) {
        DirectSteps steps(problem, index, history, common, scratch);
        problem.is_backward() ? run_backward(problem, steps) : run_forward(problem, steps);
      }
    };
    // A lone vote may be passed through unchanged, which has to be as exact as a copy.
    const bool is_lone_vote = problem.form == Form::kVotes && problem.inputs == 1;
    parallel_for(problem.is_backward() ? "direct backward" : "direct forward", threads, pieces.count(),
                 route_samples, is_lone_vote ? Subnormals::kKeep : Subnormals::kFlush);
    common.finish(problem, history, threads);
  }

  void sweep(int r) const {
    if (problem_.is_uniform(r)) {
      return products_.transform(scratch_.pending, nullptr);
    }
    T* probabilities = sample_.in_plane(history_.probabilities(r));
    T* couplings = sample_.in_plane(history_.couplings(r));
    if (r > 0) {
      products_.agree(probabilities, sample_.in_capsules(history_.total(r)));
    } else {
      fill(probabilities, sample_.blocks * sample_.block_size());
    }
    each_softmax([&](Index offset, SoftmaxAxis axis) {
      softmax<T>(probabilities + offset, sample_.needs_prior() ? scratch_.plane + offset : nullptr, axis,
                 problem_.leaky);
    });
    for (Index block = 0; problem_.masks_late() && block < sample_.blocks; block++) {
      const Index offset = block * sample_.block_size();
      sample_.mask_late(couplings + offset, probabilities + offset, block);
    }
    products_.transform(scratch_.pending, couplings);
  }

  void sweep_backward(int r) const {
    T* gradient = sample_.in_plane(history_.grad_logits(r));
    products_.agree(gradient, sample_.in_capsules(history_.grad_sums(r)));
    for (Index block = 0; problem_.grad_coupling && block < sample_.blocks; block++) {
      sample_.add_grad_coupling(gradient + block * sample_.block_size(), r, block, scratch_.plane);
    }
    each_softmax([&](Index offset, SoftmaxAxis axis) {
      softmax_backward(gradient + offset, sample_.in_plane(history_.couplings(r)) + offset,
                       sample_.in_plane(history_.probabilities(r)) + offset, axis);
    });
    if (r > 0) {
      products_.transform(scratch_.pending, gradient);
    }
  }

  void activate(int r) const { sample_.each_capsules(&Capsules::activate, history_, r, scratch_.pending); }
  void activate_backward(int r) const {
    sample_.each_capsules(&Capsules::activate_backward, history_, r, scratch_.pending);
  }

  void write_coupling() const { sample_.write_coupling(history_); }
  void write_grad_logits() const { sample_.write_grad_logits(history_); }
  void gradients() const { products_.gradients(history_); }

 private:
  DirectSteps(const Problem& problem, Index index, const History<T>& history,
              const typename Products::Common& common, const Scratch& scratch)
      : sample_(problem, index),
        problem_(problem),
        history_(history),
        scratch_(scratch),
        products_(sample_, common, scratch.products) {
    look_ahead();
    for (Index block = 0; !problem_.is_backward() && sample_.needs_prior() && block < sample_.blocks;
         block++) {
      sample_.read_prior(scratch_.plane + block * sample_.block_size(), block);
    }
  }

  // Samples of a middling size are too short for the hardware's prefetcher to get going.
  void look_ahead() const {
    const Problem& p = problem_;
    const Index size = p.in_dim * (p.weight ? 1 : p.outputs), next = sample_.index + 1;
    if (p.inputs * size < 256 || p.inputs * size > 8192 || next == p.batch) {
      return;
    }
    const Index length = Sample::length_of(p, next), capsules = Sample::capsules_size(p);
    Lookahead& ahead = sample_.ahead;
    const auto add_row = [&](const Tensor& tensor, Index pitch, Index count)
                             HCAPS_LAMBDA { ahead.add({tensor, next * pitch, 0, 1, count}); };
    if (p.logits_input_stride == p.outputs && !p.is_backward()) {
      add_row(p.logits, p.logits_sample_stride, length * p.outputs);
    }
    add_row(p.is_backward() ? p.grad_v : p.v, p.outputs * p.out_dim, p.outputs * p.out_dim);
    ahead.add(history_.sums(p.last()), next * capsules, capsules);
    ahead.add(p.is_backward() ? history_.grad_sums(p.last())
              : p.last()      ? history_.total(p.last())
                              : nullptr,
              next * capsules, capsules);
    if (!p.is_uniform(p.last())) {
      ahead.add(history_.couplings(p.last()), next * Sample::plane_size(p),
                round_up(length, kLanes<T>) * p.outputs);
    }
    add_row(p.u, p.inputs * size, length * size);
    add_row(p.grad_u, p.inputs * size, p.inputs * size);
    ahead.spread_over(products_.steps());
  }

  template <class Body>
  void each_softmax(Body body) const {
    const Index outputs = problem_.outputs;
    const SoftmaxAxis axis =
        problem_.over_inputs ? SoftmaxAxis{sample_.blocks, outputs, true} : SoftmaxAxis{outputs, 1, false};
    for (Index n = 0; n < (problem_.over_inputs ? outputs : sample_.blocks); n++) {
      body(n * (problem_.over_inputs ? kLanes<T> : sample_.block_size()), axis);
    }
  }

  const Sample sample_;
  const Problem& problem_;
  const History<T>& history_;
  const Scratch& scratch_;
  const Products products_;
};

template <class T>
void route_in(const Problem& problem, int threads, const Allocator& allocate) {
  const auto run =
      problem.weight ? DirectSteps<T, SharedWeights<T>>::run : DirectSteps<T, GivenVotes<T>>::run;
  run(problem, threads, allocate);
}

}  // namespace

void route_direct(const Problem& problem, int threads, const Allocator& allocate) {
  (problem.u.dtype == Dtype::kFloat64 ? route_in<double> : route_in<float>)(problem, threads, allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
