// When the dense form stores its votes on the CPU. They are then part of the state, which the caller sizes.
#pragma once

#include "dynamic/problem.h"

namespace hcaps::cpu {

// A batch is few if it is at most `batch`, or if D is `dims_each` times as large.
struct FewSamplesLimits {
  static constexpr Index batch = 2, dims_each = 4;
};

HCAPS_INLINE bool has_few_samples(const Problem& problem) {
  const Index most = larger(FewSamplesLimits::batch, problem.in_dim / FewSamplesLimits::dims_each);
  return problem.batch <= smaller(most, problem.in_dim - 1);
}

}  // namespace hcaps::cpu
