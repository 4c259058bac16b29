// The CPU kernels' entry points. Compiled once for each instruction set, into a namespace of its name.
#include "cpu/dense.h"
#include "cpu/direct.h"
#include "cpu/few_samples.h"
#include "cpu/squash.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

template <int Width>
void route_dense(const Problem& problem, int threads, const Allocator& allocate) {
  const bool usual = problem.in_dim == 8 && problem.out_dim == 16;
  const auto run = usual ? DenseSteps<DenseProducts<float, Width, 8, 16>>::run
                         : DenseSteps<DenseProducts<float, Width, 0, 0>>::run;
  run(problem, threads, allocate);
}

}  // namespace

void route(const Problem& problem, int threads, const Allocator& allocate) {
  const bool precise = problem.u.dtype == Dtype::kFloat64;
  if (problem.form != Form::kDense) {
    (precise ? DirectSteps<double>::run : DirectSteps<float>::run)(problem, threads, allocate);
  } else if (!precise && FewSamples<float>::suits(problem)) {
    FewSamples<float>::run(problem, threads, allocate);
  } else if (precise) {
    DenseSteps<DenseProducts<double, 1, 0, 0>>::run(problem, threads, allocate);
  } else {
    (problem.batch <= kLanes<float> ? route_dense<1> : route_dense<2>)(problem, threads, allocate);
  }
}

void squash(const SquashProblem& problem, int threads) {
  (problem.s.dtype == Dtype::kFloat64 ? squash_all<double> : squash_all<float>)(problem, threads);
}

}  // namespace hcaps::cpu::HCAPS_ISA
