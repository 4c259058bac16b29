// The schedule's steps for a matrix for each (input, output) pair, as kernel launches.
#include "dynamic/cuda/dense_steps.cuh"
#include "dynamic/cuda/forms.h"
#include "dynamic/cuda/fused.h"
#include "dynamic/cuda/paired.h"
#include "dynamic/schedule.h"

namespace hcaps::cuda {
namespace {

DenseShape shape_of(const Problem& problem) {
  return DenseShape(problem.batch, problem.inputs, problem.outputs, problem.in_dim, problem.out_dim);
}

// History's terms, but for a uniform coupling's.
int plane_terms(const Problem& problem) {
  const int first = problem.detach ? problem.last() : 0;
  return 2 * (problem.last() - first) + !problem.is_uniform(first);
}

DenseChoices choices_of(const Problem& problem) {
  const DenseShape shape = shape_of(problem);
  const bool is_double = problem.precision == Dtype::kFloat64;
  const bool fuses = problem.iterations > 1 && !problem.over_inputs && !problem.has_prior() &&
                     (can_fuse(shape, is_double) || can_pair(shape, is_double));
  return {problem.precision, problem.u.dtype, problem.weight.dtype, problem.allow_tf32,
          problem.batch,     fuses,           plane_terms(problem)};
}

template <class T>
class DenseSteps {
 public:
  DenseSteps(const Problem& problem, const DenseContext& context, const Allocator& allocate)
      : problem_(problem),
        context_(context),
        shape_(context.shape),
        fused_(context.plan.fused && !problem.grad_coupling),
        paired_(fused_ && can_pair(shape_, context.plan.is_double())),
        gradients_(context, plane_terms(problem), as_u(problem.grad_u), as_weight(problem.grad_weight)) {
    Operand u(as_u(problem.u), context.plan.element()),
        weight(as_weight(problem.weight), context.plan.element());
    const bool is_backward = problem.is_backward();
    sweep_chunks_ = paired_  ? paired_chunks(context, is_backward)
                    : fused_ ? fused_chunks(context, is_backward)
                             : transform_chunks(context, true);
    const int chunks = larger(sweep_chunks_, is_backward ? 0 : transform_chunks(context, false));
    lay_out(problem, allocate, [&](Arena& kept, Arena& workspace) {
      history_.carve(problem, shape_.plane_size(), shape_.capsules_size, !fused_, kept, workspace);
      partial_sums_ = workspace.take<T>(chunks * shape_.capsules_size);
      summaries_ = workspace.take<T>(paired_ ? summaries_size(context, is_backward) : 0);
      u.reserve(workspace);
      weight.reserve(workspace);
      gradients_.reserve(workspace);
    });
    operands_ = {u.prepare(context.queue), weight.prepare(context.queue)};
  }

  void sweep(int r) {
    if (problem_.is_uniform(r)) {
      return transform_by(nullptr);
    }
    T* plane = history_.probabilities(r);
    if (r > 0 && fused_) {
      return fuse(history_.total(r), nullptr, problem_.keeps_plane(r) ? plane : nullptr);
    }
    if (r > 0) {
      agree(context_, operands_, history_.total(r), plane);
    }
    couple<false>(r);
    transform_by(history_.couplings(r));
  }

  void sweep_backward(int r) {
    T* plane = history_.grad_logits(r);
    if (fused_) {
      return fuse(history_.grad_sums(r), history_.couplings(r), plane);
    }
    agree(context_, operands_, history_.grad_sums(r), plane);
    couple<true>(r);
    if (r > 0) {
      transform_by(plane);
    }
  }

  void activate(int r) {
    using Kernel = ActivateKernel<T>;
    const int entries = capsule_team_size(shape_.slices * kSlice);
    const int teams = power_of_two_above(smaller(ceil_div(pending_chunks_, 8), kWarp / entries));
    launch<Kernel>(ceil_div(problem_.batch * shape_.outputs * entries * teams, Kernel::kMaxThreads),
                   Kernel::kMaxThreads, 0, context_.queue,
                   StepArguments<T>{problem_, history_, shape_, r, teams, partial_sums_, pending_chunks_});
  }
  void activate_backward(int r) { activate(r); }

  void write_coupling() { unpack(history_.couplings(problem_.last()), 1, problem_.coupling); }
  void write_grad_logits() { unpack(history_.grad_logits(0), problem_.iterations, problem_.grad_logits); }

  void gradients() {
    VoteGradient gradient{problem_.uniform_coupling<T>()};
    for (int index = 0; index < history_.term_count(); index++) {
      const Term<T> term = history_.term(index);
      if (term.plane) {
        gradient.terms.push_back({term.plane, term.capsules});
      } else {
        gradient.capsules = term.capsules;
      }
    }
    gradients_.run(operands_, gradient);
  }

 private:
  PaddedTensor as_u(const Tensor& u) const {
    return padded_u(shape_, u, problem_.in_dim,
                    problem_.mask_after_softmax ? nullptr : problem_.input_mask.data);
  }
  PaddedTensor as_weight(const Tensor& weight) const {
    return padded_weight(shape_, weight, problem_.out_dim, problem_.in_dim);
  }

  void transform_by(const T* plane) {
    transform(context_, operands_, plane, problem_.uniform_coupling<T>(), partial_sums_);
    pending_chunks_ = plane ? sweep_chunks_ : transform_chunks(context_, false);
  }

  void fuse(const T* probe, const T* couplings, T* plane) {
    const FusedSweep sweep{probe, couplings, plane, partial_sums_, problem_.leaky};
    paired_ ? paired_sweep(context_, operands_, sweep, summaries_) : fused_sweep(context_, operands_, sweep);
    pending_chunks_ = sweep_chunks_;
  }

  template <bool Backward>
  void couple(int r) {
    using Kernel = CoupleKernel<T, Backward>;
    const int team = smaller(ceil_div(problem_.softmax_length(), Kernel::kHeld), Kernel::kMaxThreads / kWarp);
    const int teams = ceil_div(4, team), threads = teams * team * kWarp;
    const Index rows = Index{shape_.tiles} * (problem_.over_inputs ? shape_.outputs : shape_.inputs);
    launch<Kernel>(ceil_div(rows, teams), threads, threads * sizeof(T), context_.queue,
                   StepArguments<T>{problem_, history_, shape_, r, team});
  }

  void unpack(const T* planes, int count, const Tensor& target) const {
    unpack_planes(planes, count, target, problem_.batch, problem_.inputs * problem_.outputs, context_.queue);
  }

  const Problem& problem_;
  const DenseContext& context_;
  const DenseShape& shape_;
  const bool fused_, paired_;
  VoteGradients gradients_;
  History<T> history_{};
  Operands operands_;
  T *partial_sums_, *summaries_;
  int sweep_chunks_;
  int pending_chunks_ = 0;  // of the last transform
};

}  // namespace

std::vector<Plan> dense_route_plans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for (const DensePlan& plan : dense_plans(choices_of(problem), device)) {
    plans.push_back(plan.described());
  }
  return plans;
}

void route_dense(const Problem& problem, Queue queue, const Device& device, const Allocator& allocate) {
  const DenseContext context{shape_of(problem), choose_dense_plan(problem.plan, choices_of(problem), device),
                             device, queue};
  with_real(context.plan.is_double(), [&](auto real) {
    DenseSteps<decltype(real)> steps(problem, context, allocate);
    problem.is_backward() ? run_backward(problem, steps) : run_forward(problem, steps);
  });
}

}  // namespace hcaps::cuda
