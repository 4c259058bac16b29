// How the gradients of u and the weight are cut into tasks. A task has capsules and sums that no other
// touches, whatever the windows' overlap.
#pragma once

#include "em/cpu/window.h"
#include "em/schedule.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class Part>
class EmGradients {
  using T = typename Part::T;
  using V = typename Part::V;
  using View = typename Part::View;
  static constexpr int kChain = 32;  // windows that are summed apart, which keeps a long sum accurate

 public:
  explicit EmGradients(const Part& part) : part_(part), problem_(part.problem) {}

  // Into how many runs of samples the whole backward pass can be cut, or 0 if they would be too few. Each
  // sums a matrix for every pair of a window, so it takes at least 16 windows.
  static Index whole_runs(const Part& part) {
    const EmProblem& problem = part.problem;
    const Index runs = smaller(smaller(problem.batch, 32), problem.batch * problem.sample_windows() / 16);
    const bool has_work = problem.grad_u || problem.grad_weight || problem.grad_a;
    return has_work && EmWindow<Part>::suits(part) && runs >= 8 ? runs : 0;
  }

  bool sums_weight() const { return problem_.grad_weight && !EmStoredVotes<Part>::suits(problem_); }

  void carve(Arena& workspace, Index samples) {
    const Index runs = whole_runs(part_);
    splits_ = runs ? runs : clamp(32 / problem_.types, 1, samples);
    totals_ = workspace.take<V>(sums_weight() ? splits_ * part_.weight_vectors() : 0);
    memory_.carve(workspace, smaller(part_.threads, runs ? runs : splits_ * problem_.types),
                  [&](Arena& arena) {
                    if (runs) {
                      Run{part_, arena};
                    } else {
                      carve_chain(arena);
                    }
                  });
  }

  // A task takes a run's windows through the whole pass, so that their votes are formed only once.
  void run_whole() const {
    parallel_for("windows backward", part_.threads, splits_, [&](Index task, int thread) {
      Arena arena = memory_.of(thread);
      Run run(part_, arena);
      const Range samples{problem_.batch * task / splits_, problem_.batch * (task + 1) / splits_};
      const Index size = sums_weight() ? part_.weight_vectors() : 0;
      V* const total = totals_ + task * size;
      clear(problem_.grad_u, part_.pose_size(), samples, {0, problem_.types});
      clear(problem_.grad_a, 1, samples, {0, problem_.types});
      const Pieces chains{samples.size() * problem_.sample_windows(), kChain};
      for (Index chain = 0, first = samples.begin * problem_.sample_windows(); chain < chains.count();
           chain++) {
        V* const sums = chain ? run.chain : total;
        fill(reinterpret_cast<T*>(sums), size * kLanes<T>);
        for (Index window = first + chains[chain].begin; window < first + chains[chain].end; window++) {
          run.part.history.begin_part(window);
          const EmWindow<Part> steps(run.part, window, run.votes);
          run_iterations(problem_, steps);
          steps.gradients(sums);
        }
        for (Index n = 0; chain && n < size; n++) {
          total[n] += sums[n];
        }
      }
    });
  }

  // After a part's iterations. A task takes some types in some samples.
  void add_part() const {
    if (sums_weight() && part_.samples.begin == 0) {
      fill(reinterpret_cast<T*>(totals_), splits_ * part_.weight_vectors() * kLanes<T>);
    }
    const Pieces splits{part_.samples.size(), ceil_div(part_.samples.size(), splits_)};
    // Enough cuts for a quick thread to relieve a slow one, and no more: neighbouring types share cache
    // lines.
    const Pieces types{problem_.types, ceil_div(problem_.types, ceil_div(4 * part_.threads, splits.count()))};
    parallel_for("gradients", part_.threads, splits.count() * types.count(), [&](Index task, int thread) {
      const Index split = task / types.count(), windows = problem_.sample_windows();
      const Range samples{part_.samples.begin + splits[split].begin, part_.samples.begin + splits[split].end};
      const Range own = types[task % types.count()];
      clear(problem_.grad_u, part_.pose_size(), samples, own);
      clear(problem_.iterations == 1 || part_.grad_a_by_window ? problem_.grad_a : Tensor{}, 1, samples, own);
      Arena arena = memory_.of(thread);
      V* const sums = carve_chain(arena);
      const Pieces chains{samples.size() * windows, kChain};
      for (Index chain = 0, first = samples.begin * windows; chain < chains.count(); chain++) {
        for (int type = own.begin; type < own.end; type++) {
          add_chain({first + chains[chain].begin, first + chains[chain].end}, type, sums,
                    totals_ + split * part_.weight_vectors());
        }
      }
    });
  }

  // Adds the splits, and takes the outputs out of the lanes.
  void write_grad_weight() const {
    const Index size = part_.matrix_size();
    parallel_for("unpack", part_.threads, problem_.weight_inputs(), [&](Index input, int) {
      for (int vector = 0; vector < part_.vectors_across; vector++) {
        V* sums = totals_ + part_.matrix_at(input, vector);
        for (Index split = 1; split < splits_; split++) {
          for (Index n = 0; n < size; n++) {
            sums[n] += sums[split * part_.weight_vectors() + n];
          }
        }
        part_.reorder(sums);
        const Index offset = (input * problem_.outputs + vector * kLanes<T>)*size;
        write_tile({problem_.grad_weight, offset, size, part_.lanes_of(vector), size},
                   reinterpret_cast<T*>(sums), 1);
      }
    });
  }

 private:
  // A thread's part of one window.
  struct Run {
    Part part;
    V *votes, *chain;

    Run(const Part& whole, Arena& arena) : part(whole) {
      part.history.carve_gradients(whole.problem, 1, arena);
      part.grad_a_by_window = arena.take<T>(whole.problem.window_inputs());
      votes = arena.take<V>(EmWindow<Part>::vote_vectors(whole));
      chain = arena.take<V>(whole.problem.grad_weight ? whole.weight_vectors() : 0);
    }
  };

  Index input_vectors() const { return part_.vectors_across * part_.matrix_size(); }
  Index type_vectors() const { return problem_.weight_inputs() / problem_.types * input_vectors(); }
  V* carve_chain(Arena& arena) const { return arena.take<V>(sums_weight() ? type_vectors() : 0); }

  void clear(const Tensor& gradient, Index size, Range samples, Range types) const {
    for (Index place = samples.begin * part_.map_positions();
         gradient && place < samples.end * part_.map_positions(); place++) {
      fill(Part::numbers(gradient) + (place * problem_.types + types.begin) * size, types.size() * size);
    }
  }

  void add_chain(Range windows, int type, V* chain, V* total) const {
    if (sums_weight()) {
      fill(reinterpret_cast<T*>(chain), type_vectors() * kLanes<T>);
    }
    for (Index window = windows.begin; window < windows.end; window++) {
      for (int vector = 0; vector < part_.vectors_across; vector++) {
        V* const own = chain + vector * part_.matrix_size();
        const Index pitch = problem_.shares_positions ? 0 : input_vectors();
        EmVoteGradients<View>(part_).add(part_.view(window, vector), type, problem_.types,
                                         [=](const auto& slot)
                                             HCAPS_LAMBDA { return own + slot.position * pitch; });
      }
    }
    for (Index input = type; sums_weight() && input < problem_.weight_inputs(); input += problem_.types) {
      for (int vector = 0; vector < part_.vectors_across; vector++) {
        for (Index n = 0, at = part_.matrix_at(input, vector); n < part_.matrix_size(); n++) {
          total[at + n] += *chain++;
        }
      }
    }
  }

  const Part& part_;
  const EmProblem& problem_;
  Index splits_;  // of the samples, each with totals of its own
  V* totals_;
  ThreadMemory memory_;
};

}  // namespace hcaps::cpu::HCAPS_ISA
