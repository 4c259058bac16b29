// The routing's entry point. Compiled once for each instruction set, into a namespace of its name.
#include "dynamic/cpu/forms.h"
#include "platform/cpu/pages.h"

namespace hcaps::cpu::HCAPS_ISA {

void route(const Problem& problem, int threads, const Allocator& allocate) {
  const Index u_rows = problem.batch * problem.inputs * (problem.form == Form::kVotes ? problem.outputs : 1);
  prefer_huge_pages(problem.grad_u, u_rows * problem.in_dim);
  if (!problem.is_backward()) {
    prefer_huge_pages(problem.state.data, problem.state_bytes);
  }
  if (problem.form != Form::kDense) {
    return route_direct(problem, threads, allocate);
  }
  prefer_huge_pages(problem.grad_weight, problem.weight_count());
  route_dense(problem, threads, allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
