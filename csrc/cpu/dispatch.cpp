// Chooses the build of the kernels that this processor runs best.
#include <atomic>
#include <stdexcept>

#include "cpu/api.h"
#include "cpu/pages.h"

#define HCAPS_DECLARE_KERNELS(isa)                   \
  namespace hcaps::cpu::isa {                        \
  void route(const Problem&, int, const Allocator&); \
  void squash(const SquashProblem&, int);            \
  }
HCAPS_DECLARE_KERNELS(baseline)
HCAPS_DECLARE_KERNELS(avx2)
HCAPS_DECLARE_KERNELS(avx512)

namespace hcaps::cpu {
namespace {

struct Kernels {
  const char* name;
  decltype(&baseline::route) route;
  decltype(&baseline::squash) squash;
};

const std::vector<Kernels>& runnable() {
  static const std::vector<Kernels> found = [] {
    std::vector<Kernels> kernels;
#ifdef HCAPS_X86_KERNELS
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      kernels.push_back({"avx512", avx512::route, avx512::squash});
    }
    if (has_avx2) kernels.push_back({"avx2", avx2::route, avx2::squash});
#endif
    kernels.push_back({"baseline", baseline::route, baseline::squash});
    return kernels;
  }();
  return found;
}

std::atomic<std::size_t> chosen{0};

}  // namespace

void route(const Problem& problem, int threads, const Allocator& allocate) {
  const auto advise = [](const Tensor& tensor, Index count) {
    prefer_huge_pages(tensor.data, count * element_bytes(tensor.dtype));
  };
  const Index u_rows = problem.batch * problem.inputs * (problem.form == Form::kVotes ? problem.outputs : 1);
  advise(problem.grad_u, u_rows * problem.in_dim);
  advise(problem.grad_weight, problem.weight_count());
  if (!problem.is_backward()) {
    prefer_huge_pages(problem.state.data, problem.state_bytes);
  }
  runnable()[chosen].route(problem, threads, [&](std::size_t bytes) {
    const std::uintptr_t address = allocate(bytes);
    prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
    return address;
  });
}

void squash(const SquashProblem& problem, int threads) { runnable()[chosen].squash(problem, threads); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : runnable()) {
    names.push_back(kernels.name);
  }
  return names;
}

std::string instruction_set() { return runnable()[chosen].name; }

void use_instruction_set(const std::string& name) {
  for (std::size_t index = 0; index < runnable().size(); index++) {
    if (name == runnable()[index].name) {
      chosen = index;
      return;
    }
  }
  throw std::invalid_argument("this processor or build has no instruction set named '" + name + "'");
}

}  // namespace hcaps::cpu
