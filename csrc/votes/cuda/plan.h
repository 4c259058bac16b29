// The ways to run the dense products. Which one runs changes the rounding and the speed, and nothing that a
// forward pass keeps.
#pragma once

#include "platform/cuda/api.h"
#include "platform/cuda/device.h"

namespace hcaps::cuda {

enum class Arithmetic { kFloat64, kFloat32, kThreeTf32, kTf32, kBFloat16, kFloat16 };

struct DensePlan {
  Arithmetic arithmetic;
  bool fused;         // the softmax has no kernel of its own: a sweep is one kernel or a pair
  bool large_blocks;  // the gradients' blocks have 16 warps and not 8, which halves their reads of capsules

  Plan described() const;

  int gradient_warps() const { return large_blocks ? 16 : 8; }
  bool is_double() const { return arithmetic == Arithmetic::kFloat64; }
  Dtype real() const { return is_double() ? Dtype::kFloat64 : Dtype::kFloat32; }
  Dtype element() const {
    return arithmetic == Arithmetic::kBFloat16  ? Dtype::kBFloat16
           : arithmetic == Arithmetic::kFloat16 ? Dtype::kFloat16
                                                : real();
  }
};

// What decides between plans.
struct DenseChoices {
  Dtype precision, u, weight;
  bool allow_tf32;
  Index batch;
  bool can_fuse;
  int planes;  // in the votes' gradient
};

// Those that can run, with the default first.
std::vector<DensePlan> dense_plans(const DenseChoices& choices, const Device& device);

// The plan with that number, or the default for 0.
DensePlan choose_dense_plan(int number, const DenseChoices& choices, const Device& device);

}  // namespace hcaps::cuda
