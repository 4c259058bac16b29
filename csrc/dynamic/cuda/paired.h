// A whole sweep of the dense form in two kernels, where there are too many outputs for one.
#pragma once

#include "dynamic/cuda/fused.h"

namespace hcaps::cuda {

// Every block reads all blocks' summaries of its rows. With more blocks than outputs in each, that would be
// more than the planes that it saves.
inline bool can_pair(const DenseShape& shape, bool is_double) {
  const int most = most_fused_outputs(is_double);
  return shape.slices == 1 && shape.outputs > most && shape.outputs <= most * most;
}

int paired_chunks(const DenseContext& context, bool is_backward);
// The numbers that the first kernel leaves for the second.
Index summaries_size(const DenseContext& context, bool is_backward);
void paired_sweep(const DenseContext& context, Operands operands, const FusedSweep& sweep, void* summaries);

}  // namespace hcaps::cuda
