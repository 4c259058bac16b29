// EM routing's entry point, and its steps on a CPU.
#include "em/cpu/couplings.h"
#include "em/cpu/gradients.h"
#include "em/cpu/window.h"
#include "em/schedule.h"
#include "platform/cpu/pages.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

template <class T, int Side, bool Shifted>
class EmSteps {
  using Part = EmPart<T, Side, Shifted>;
  using Stored = EmStoredVotes<Part>;

 public:
  static void run(const EmProblem& problem, int threads, const Allocator& allocate) {
    const Index samples = Stored::suits(problem) ? Stored::samples_at_a_time(problem)
                                                 : samples_at_a_time(problem, 1 << 14, 1 << 22);
    const double pairs =
        double(samples) * problem.sample_windows() * problem.window_inputs() * problem.outputs;
    EmSteps steps(problem, threads_for(pairs * problem.components() * problem.in_dim, threads), samples,
                  allocate);
    steps.pack();
    if (steps.is_whole_) {
      steps.gradients_.run_whole();
    } else {
      run_em(problem, samples, steps,
             [&] { steps.by_window_ ? steps.iterate_by_window() : run_iterations(problem, steps); });
    }
    if (steps.gradients_.sums_weight()) {
      steps.gradients_.write_grad_weight();
    }
  }

  void begin_part(Index first, Index end) {
    part_.samples = {first, end};
    part_.history.begin_part(first * part_.problem.sample_windows());
    if (Stored::suits(part_.problem)) {
      Stored(part_).form();
    }
  }

  void logits(int r) const {
    part_.each_window("logits", [&](const auto& view) { write_logits(view, r); });
  }
  void couple(int r) const { EmCouplings<Part>(part_, r).forward(); }
  void fit(int r) const {
    part_.each_window("fit", [&](const auto& view) { fit_outputs(view, r); });
  }

  void fit_backward(int r) const {
    part_.each_window("fit backward", [&](const auto& view) { fit_outputs_backward(view, r); });
  }
  void grad_weights(int r) const {
    part_.each_window("weights backward", [&](const auto& view) { write_grad_weights(view, r); });
  }
  void couple_backward(int r) const { EmCouplings<Part>(part_, r).backward(); }
  void gradients() const {
    gradients_.add_part();
    if (Stored::suits(part_.problem)) {
      Stored(part_).contract();
    }
  }

 private:
  EmSteps(const EmProblem& problem, int threads, Index samples, const Allocator& allocate)
      : part_(problem, threads),
        gradients_(part_),
        is_whole_(EmGradients<Part>::whole_runs(part_)),
        by_window_(!is_whole_ && EmWindow<Part>::suits(part_)) {
    lay_out(problem, allocate, [&](Arena& state, Arena& workspace) {
      part_.history.carve(problem, kLanes<T>, is_whole_ ? 0 : samples, state, workspace);
      part_.weights = workspace.take<Vector<T>>(Stored::suits(problem) ? 0 : part_.weight_vectors());
      if (Stored::suits(problem)) {
        part_.stored_votes = workspace.take<Vector<T>>(samples * problem.sample_windows() *
                                                       EmWindow<Part>::vote_vectors(part_));
      }
      part_.first_couplings = workspace.take<T>(part_.map_positions());
      part_.slots = workspace.take<typename Part::Slot>(problem.window_inputs());
      gradients_.carve(workspace, samples);
      if (by_window_) {
        const Index windows = samples * problem.sample_windows();
        votes_.carve(workspace, smaller(threads, windows), [&](Arena& arena) { carve_votes(arena); });
        part_.grad_a_by_window = workspace.take<T>(problem.is_backward() * windows * problem.window_inputs());
      }
    });
  }

  Vector<T>* carve_votes(Arena& arena) const {
    return arena.take<Vector<T>>(EmWindow<Part>::vote_vectors(part_));
  }

  void iterate_by_window() const {
    const EmProblem& problem = part_.problem;
    const Index first = part_.samples.begin * problem.sample_windows(),
                size = EmWindow<Part>::vote_vectors(part_);
    const Pieces pieces{part_.samples.size() * problem.sample_windows(), ceil_div(1024, size)};
    parallel_for(problem.is_backward() ? "windows backward" : "windows", part_.threads, pieces.count(),
                 [&](Index task, int thread) {
                   Arena arena = votes_.of(thread);
                   Vector<T>* const votes = carve_votes(arena);
                   for (Index n = pieces[task].begin; n < pieces[task].end; n++) {
                     const EmWindow<Part> window(part_, first + n, votes);
                     run_iterations(problem, window);
                   }
                 });
  }

  void pack() {
    const EmProblem& problem = part_.problem;
    const Index size = part_.matrix_size();
    parallel_for("pack", part_.threads, part_.stored_votes ? 0 : problem.weight_inputs(),
                 [&](Index input, int) {
                   for (int vector = 0; vector < part_.vectors_across; vector++) {
                     T* tile = reinterpret_cast<T*>(part_.weights + part_.matrix_at(input, vector));
                     read_tile(tile, 1,
                               {problem.weight, (input * problem.outputs + vector * kLanes<T>)*size, size,
                                part_.lanes_of(vector), size});
                     part_.reorder(vectors(tile));
                   }
                 });
    for (int position = 0; position < problem.positions(); position++) {
      const Index capsule = problem.from_corner(position), first = Index{position} * problem.types;
      for (int type = 0; type < problem.types; type++) {
        part_.slots[first + type] = {capsule + type, capsule / problem.types,
                                     problem.shares_positions ? type : first + type, position};
      }
    }
    for (Index place = 0; place < part_.map_positions(); place++) {
      part_.first_couplings[place] =
          problem.coupling_among<T>(Holders(problem, place * problem.types).count());
    }
  }

  Part part_;
  EmGradients<Part> gradients_;
  const bool is_whole_;  // a backward pass that needs no parts
  const bool by_window_;
  ThreadMemory votes_;  // of a window
};

}  // namespace

void em_route(const EmProblem& problem, int threads, const Allocator& allocate) {
  if (!problem.is_backward()) {
    prefer_huge_pages(problem.state.data, problem.state_bytes);
  }
  const bool usual = problem.rows == 4 && problem.in_dim == 4 && problem.out_dim == 4;
  const auto run = problem.u.dtype == Dtype::kFloat64 ? EmSteps<double, 0, true>::run
                   : !usual                           ? EmSteps<float, 0, true>::run
                   : problem.offsets                  ? EmSteps<float, 4, true>::run
                                                      : EmSteps<float, 4, false>::run;
  run(problem, threads, allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
