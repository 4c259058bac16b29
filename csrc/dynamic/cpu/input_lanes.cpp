// The schedule's steps for a matrix for each pair, with a block of inputs in the lanes. Planes and capsules
// are laid out as in the direct form. With batch_mean all samples use the first one's planes.
#include "votes/cpu/input_lanes.h"

#include <vector>

#include "dynamic/cpu/activate.h"
#include "dynamic/cpu/direct_sample.h"
#include "dynamic/cpu/few_samples.h"
#include "dynamic/cpu/forms.h"
#include "dynamic/schedule.h"
#include "softmax/cpu/lanes.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

// The problem of some of the samples.
Problem part_of(const Problem& whole, Range samples) {
  Problem part = whole;
  const Index first = samples.begin, inputs = first * whole.inputs;
  part.batch = samples.size();
  for (Tensor* tensor : {&part.u, &part.grad_u}) {
    *tensor = advanced(*tensor, inputs * whole.in_dim);
  }
  for (Tensor* tensor : {&part.v, &part.grad_v, &part.grad_bias}) {
    *tensor = advanced(*tensor, first * whole.outputs * whole.out_dim);
  }
  for (Tensor* tensor : {&part.coupling, &part.grad_coupling, &part.grad_logits}) {
    *tensor = advanced(*tensor, inputs * whole.outputs);
  }
  part.logits = advanced(whole.logits, first * whole.logits_sample_stride);
  part.input_mask = advanced_by_bytes(whole.input_mask, inputs);
  part.output_mask = advanced_by_bytes(whole.output_mask, first * whole.outputs);
  return part;
}

template <class T>
class InputLaneSteps {
  using V = Vector<T>;
  using Sample = DirectSample<T>;
  using Capsules = CapsuleSteps<T, 1>;

 public:
  // The first `tiled` samples go in tiles.
  static void run(const Problem& whole, Index tiled, int threads, const Allocator& allocate) {
    const Problem rest = part_of(whole, {tiled, whole.batch});
    InputLaneSteps steps(rest, tiled > 0, threads);
    if (tiled > 0) {
      Arena kept, workspace;  // only to measure where the tiles' state starts
      steps.carve(kept, workspace);
      Problem first = part_of(whole, {0, tiled});
      first.state = advanced_by_bytes(whole.state, kept.used());
      first.state_bytes -= whole.state ? kept.used() : 0;
      route_in_tiles(first, threads, allocate);
    }
    lay_out(rest, allocate, [&](Arena& kept, Arena& workspace) { steps.carve(kept, workspace); });
    rest.is_backward() ? run_backward(rest, steps) : run_forward(rest, steps);
  }

  void sweep(int r) const {
    const int transform = !problem_.is_backward() || r > 0 ? kTransform : 0;
    if (is_uniform(r)) {
      return walk("uniform transform", r, kTransform);
    }
    if (!problem_.over_inputs) {
      return walk("sweep", r, kAgree | kCouple | transform);
    }
    walk("agreement", r, kAgree);
    const Index outputs = problem_.outputs;
    parallel_for("softmax", threads_, planes_ * outputs, [&](Index task, int) {
      const Index offset = plane_at(task / outputs, 0) + task % outputs * kLanes<T>;
      couple(plane_of(r) + offset, r, offset, {lanes_.blocks(), outputs, true});
    });
    if (transform) {
      walk("transform", r, kTransform);
    }
  }
  void sweep_backward(int r) const { sweep(r); }

  void activate(int r) const { each_sample_of_capsules(&Capsules::activate, r, true); }
  void activate_backward(int r) const {
    each_sample_of_capsules(&Capsules::activate_backward, r, r < problem_.last());
  }

  void write_coupling() const {
    parallel_for("coupling", threads_, problem_.batch,
                 [&](Index b, int) { samples_[b].write_coupling(history_); });
  }
  void write_grad_logits() const {
    parallel_for("logits gradient", threads_, problem_.batch,
                 [&](Index b, int) { samples_[b].write_grad_logits(history_); });
  }

  void gradients() const {
    each_chunk("gradients", [&](Index chunk, const Scratch& scratch) {
      for (Index block = lanes_.chunks[chunk].begin; block < lanes_.chunks[chunk].end; block++) {
        write_gradients(block, scratch);
      }
    });
  }

 private:
  enum Stage { kAgree = 1, kCouple = 2, kTransform = 4 };

  // Each thread's own, for one block.
  struct Scratch {
    V *slice, *u, *grad_u;  // [e][d] and [b][d]
    V* votes;               // [j][b][e], or their gradient for one j
    T *logits, *spare;      // [j]
  };

  InputLaneSteps(const Problem& problem, bool follows_tiles, int threads)
      : problem_(problem),
        lanes_(problem),
        threads_(threads_for(double(problem.batch + 1) * problem.weight_count(), threads)),
        planes_(problem.batch_mean ? 1 : problem.batch),
        follows_tiles_(follows_tiles),
        needs_plane_(problem.over_inputs || problem.masks_late()),
        stored_blocks_(!follows_tiles && has_few_samples(problem) ? blocks_to_store() : 0) {
    samples_.reserve(problem.batch);
    for (Index b = 0; b < problem.batch; b++) {
      samples_.emplace_back(problem, b);
    }
  }

  // Inference with batch_mean stores less than one sample's votes, to need no more memory than a tile does.
  Index blocks_to_store() const {
    const bool is_capped = problem_.batch_mean && !problem_.state;
    return is_capped ? lanes_.blocks() * 7 / (8 * problem_.batch) : lanes_.blocks();
  }

  void carve(Arena& kept, Arena& workspace) {
    history_.carve(problem_, planes_ * Sample::plane_size(problem_), capsules_size(), needs_plane_, kept,
                   workspace);
    votes_ = kept.take<V>(stored_blocks_ * block_votes());
    partial_sums_ = workspace.take<T>(lanes_.chunks.count() * capsules_size());
    scratch_.carve(workspace, smaller(threads_, lanes_.chunks.count()),
                   [&](Arena& arena) { carve_scratch(arena); });
  }

  Index capsules_size() const { return problem_.batch * Sample::capsules_size(problem_); }
  Index output_votes() const { return problem_.batch * problem_.out_dim; }
  Index block_votes() const { return problem_.outputs * output_votes(); }
  Index block_size() const { return problem_.outputs * kLanes<T>; }
  Index plane_at(Index sample, Index block) const {
    return ((problem_.batch_mean ? 0 : sample) * lanes_.blocks() + block) * block_size();
  }
  bool is_uniform(int r) const { return !problem_.is_backward() && problem_.is_uniform(r); }

  // Null if the couplings can stay in each thread's scratch.
  T* plane_of(int r) const {
    return problem_.is_backward()                    ? history_.grad_logits(r)
           : needs_plane_ || problem_.keeps_plane(r) ? history_.probabilities(r)
                                                     : nullptr;
  }

  Scratch carve_scratch(Arena& arena) const {
    const Index rows = problem_.batch * problem_.in_dim;
    return {arena.take<V>(lanes_.slice_size()),
            arena.take<V>(rows),
            arena.take<V>(problem_.grad_u ? rows : 0),
            arena.take<V>(stored_blocks_ == lanes_.blocks() ? output_votes() : block_votes()),
            arena.take<T>(block_size()),
            arena.take<T>(block_size())};
  }

  template <class Body>
  void each_chunk(const char* name, const Body& body) const {
    parallel_for(name, threads_, lanes_.chunks.count(), [&](Index chunk, int thread) {
      Arena arena = scratch_.of(thread);
      body(chunk, carve_scratch(arena));
    });
  }

  void each_sample_of_capsules(void (Capsules::*step)(int, T*) const, int r, bool has_partial_sums) const {
    const Index chunks = has_partial_sums ? lanes_.chunks.count() : 0, size = Sample::capsules_size(problem_);
    parallel_for("activation", threads_for(chunks * capsules_size(), threads_), problem_.batch,
                 [&](Index b, int) {
                   T* pending = partial_sums_ + b * size;
                   add_up(pending, size, chunks, capsules_size());
                   samples_[b].each_capsules(step, history_, r, pending);
                 });
  }

  void walk(const char* name, int r, int stages) const {
    each_chunk(name, [&](Index chunk, const Scratch& scratch) {
      T* sums = partial_sums_ + chunk * capsules_size();
      fill(sums, stages & kTransform ? capsules_size() : 0);
      for (Index block = lanes_.chunks[chunk].begin; block < lanes_.chunks[chunk].end; block++) {
        sweep_block(r, stages, block, sums, scratch);
      }
    });
  }

  void sweep_block(int r, int stages, Index block, T* sums, const Scratch& scratch) const {
    const bool is_first = !problem_.is_backward() && r == 0;
    const bool is_stored = block < stored_blocks_;
    V* votes = is_stored ? votes_ + block * block_votes() : scratch.votes;
    if (is_first ? stages & kTransform : !is_stored) {
      read_inputs(block, scratch);
      for (Index j = 0; j < problem_.outputs; j++) {
        lanes_.each_slice(scratch.slice, problem_.weight, block, j, [&](Range slice) {
          lanes_.votes(votes + j * output_votes(), scratch.slice, slice, scratch.u, problem_.batch);
        });
      }
    }
    for (Index b = 0; b < planes_; b++) {
      const Range sharing{b, problem_.batch_mean ? problem_.batch : b + 1};
      const Index offset = plane_at(b, block);
      T* factors = is_uniform(r) ? nullptr : plane_of(r) ? plane_of(r) + offset : scratch.logits;
      if (stages & kAgree) {
        write_logits(factors, r, sharing, block, votes, scratch);
      }
      if (stages & kCouple) {
        couple(factors, r, offset, {problem_.outputs, 1, false});
      }
      if (stages & kTransform && !problem_.is_backward() && problem_.masks_late()) {
        samples_[b].mask_late(history_.couplings(r) + offset, factors, block);
        factors = history_.couplings(r) + offset;
      }
      for (Index sample = b; stages & kTransform && sample < sharing.end; sample++) {
        transform(samples_[sample].in_capsules(sums), factors, votes + sample * problem_.out_dim);
      }
    }
  }

  void read_inputs(Index block, const Scratch& scratch) const {
    for (const Sample& sample : samples_) {
      V* u = scratch.u + sample.index * problem_.in_dim;
      read_tile(reinterpret_cast<T*>(u), 1, lanes_.window(problem_.u, problem_.in_dim, sample.index, block));
      clear_padding(u, sample, block);
    }
  }

  void clear_padding(V* row, const Sample& sample, Index block) const {
    if (problem_.input_mask && !problem_.mask_after_softmax) {
      const auto is_read = sample.present(block, true);
      for (Index d = 0; d < problem_.in_dim; d++) {
        row[d] = is_read ? row[d] : V{};
      }
    }
  }

  // Or in the backward pass, the couplings' gradients.
  void write_logits(T* logits, int r, Range sharing, Index block, const V* votes,
                    const Scratch& scratch) const {
    const Index outputs = problem_.outputs, dim = problem_.out_dim, pitch = lanes_.padded_out_dim();
    const Index votes_pitch = output_votes();
    const T* probes = problem_.is_backward() ? history_.grad_sums(r) : r > 0 ? history_.total(r) : nullptr;
    const T share = T(1) / sharing.size();
    V* values = vectors(logits);
    for (Index j = 0; j < outputs; j++) {
      V sum{};
      for (Index b = sharing.begin; probes && b < sharing.end; b++) {
        sum += lanes_.dot(votes + j * votes_pitch + b * dim, probes + (b * outputs + j) * pitch, dim);
      }
      values[j] = share * sum;
    }
    const Sample& sample = samples_[sharing.begin];
    if (problem_.is_backward()) {
      sample.add_grad_coupling(logits, r, block, scratch.spare);
    } else if (sample.needs_prior()) {
      sample.read_prior(scratch.spare, block);
      for (Index j = 0; j < outputs; j++) {
        values[j] = with_prior<T>(values[j], vectors(scratch.spare)[j]);
      }
    }
  }

  // `offset` is where `values` lie, or would lie, in a whole plane.
  void couple(T* values, int r, Index offset, SoftmaxAxis axis) const {
    if (problem_.is_backward()) {
      softmax_backward(values, history_.couplings(r) + offset, history_.probabilities(r) + offset, axis);
    } else {
      softmax<T>(values, nullptr, axis, problem_.leaky);
    }
  }

  // No factors stand for the uniform coupling.
  void transform(T* sums, const T* factors, const V* votes) const {
    const InputLanes<T> lanes = lanes_;  // a copy, which the stores cannot alias
    const V uniform = splat(problem_.template uniform_coupling<T>());
    for (Index j = 0, pitch = output_votes(); j < lanes.outputs; j++) {
      lanes.transform(sums + j * lanes.padded_out_dim(), factors ? vectors(factors)[j] : uniform,
                      votes + j * pitch);
    }
  }

  void write_gradients(Index block, const Scratch& scratch) const {
    const Problem& p = problem_;
    if (p.grad_weight) {
      read_inputs(block, scratch);
    }
    for (Index j = 0; j < p.outputs; j++) {
      for (Index b = 0; b < p.batch; b++) {
        write_grad_vote(scratch.votes + b * p.out_dim, b, block, j);
      }
      if (p.grad_u) {
        lanes_.each_slice(scratch.slice, p.weight, block, j, [&](Range slice) {
          lanes_.pull_back(scratch.grad_u, scratch.slice, slice, scratch.votes, p.batch, j > 0);
        });
      }
      if (p.grad_weight) {
        lanes_.write_weight_gradient(p.grad_weight, block, j, scratch.votes, scratch.u, p.batch,
                                     follows_tiles_, scratch.slice);
      }
    }
    for (Index b = 0; p.grad_u && b < p.batch; b++) {
      V* grad_u = scratch.grad_u + b * p.in_dim;
      clear_padding(grad_u, samples_[b], block);
      write_tile(lanes_.window(p.grad_u, p.in_dim, b, block), reinterpret_cast<T*>(grad_u), 1);
    }
  }

  void write_grad_vote(V* grad_vote, Index b, Index block, Index j) const {
    const Index plane = plane_at(b, block) + j * kLanes<T>;
    const Index capsule = (b * problem_.outputs + j) * lanes_.padded_out_dim();
    const V uniform = splat(problem_.template uniform_coupling<T>());
    in_blocks<8>(problem_.out_dim, [&](auto rows, int first) HCAPS_LAMBDA {
      V sums[rows][1] = {};
      for (int index = 0; index < history_.term_count(); index++) {
        const Term<T> term = history_.term(index);
        const V factor = term.plane ? *vectors(term.plane + plane) : uniform;
        const T* values = as_base(term.capsules + capsule + first);
        each(sums, [&](V& sum, int e, int) HCAPS_LAMBDA { sum += factor * values[e]; });
      }
      each(sums, [&](V sum, int e, int) HCAPS_LAMBDA { grad_vote[first + e] = sum; });
    });
  }

  const Problem& problem_;
  const InputLanes<T> lanes_;
  const int threads_;
  const Index planes_;        // samples that have their own
  const bool follows_tiles_;  // which have written their part of grad_weight
  const bool needs_plane_;
  const Index stored_blocks_;  // the first so many have their votes in `votes_`
  std::vector<Sample> samples_;
  History<T> history_;
  V* votes_;         // [block][j][b][e]
  T* partial_sums_;  // capsules, for each chunk
  ThreadMemory scratch_;
};

template <class T>
void route_in(const Problem& problem, int threads, const Allocator& allocate) {
  // Votes that are kept save most of the walks over the weights.
  const double share = has_few_samples(problem) ? 0.4 : 1;
  const Index tiled =
      samples_in_tiles<T>(problem.batch, problem.inputs, !problem.batch_mean && share == 1, share);
  tiled == problem.batch ? route_in_tiles(problem, threads, allocate)
                         : InputLaneSteps<T>::run(problem, tiled, threads, allocate);
}

}  // namespace

void route_dense(const Problem& problem, int threads, const Allocator& allocate) {
  (problem.u.dtype == Dtype::kFloat64 ? route_in<double> : route_in<float>)(problem, threads, allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
