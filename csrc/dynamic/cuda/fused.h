// A whole sweep of the dense form in one kernel.
#pragma once

#include "votes/cuda/products.h"

namespace hcaps::cuda {

// plane = softmax(agreement(probe)), or that softmax's backward if its `couplings` are given; then
// partial_sums = transform(plane).
struct FusedSweep {
  const void *probe, *couplings;
  void* plane;  // none if it is not to be kept
  void* partial_sums;
  bool leaky;
};

// A block needs a warp for every output, in the registers and shared memory of any GPU.
inline int most_fused_outputs(bool is_double) { return is_double ? 8 : 16; }

inline bool can_fuse(const DenseShape& shape, bool is_double) {
  return shape.slices == 1 && shape.outputs <= most_fused_outputs(is_double);
}

int fused_chunks(const DenseContext& context, bool is_backward);
void fused_sweep(const DenseContext& context, Operands operands, const FusedSweep& sweep);

}  // namespace hcaps::cuda
