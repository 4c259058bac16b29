#pragma once

#include "dynamic/cpu/few_samples.h"
#include "dynamic/history.h"
#include "dynamic/problem.h"
#include "platform/binding.h"
#include "squash/bind.h"

HCAPS_DECLARE_KERNEL(route, Problem)

namespace hcaps {

namespace cuda {
// Those that can run, with the default first.
std::vector<Plan> route_plans(const Problem& problem, int device);
}  // namespace cuda

inline void bind_dynamic(py::module_& module) {
  using namespace py::literals;
  module.attr("STATE_PADDING") = py::dict("batch"_a = StatePadding::batch, "inputs"_a = StatePadding::inputs,
                                          "in_dim"_a = StatePadding::in_dim,
                                          "out_dim"_a = StatePadding::out_dim, "gaps"_a = StatePadding::gaps);
  module.attr("FEW_SAMPLES") =
      py::dict("batch"_a = cpu::FewSamplesLimits::batch, "dims_each"_a = cpu::FewSamplesLimits::dims_each);
  bind_enum<Form>(module, "FORMS",
                  {{"dense", Form::kDense},
                   {"output_matrices", Form::kOutputMatrices},
                   {"one_matrix", Form::kOneMatrix},
                   {"votes", Form::kVotes}});
  KernelBinding<Problem> kernel(module, HCAPS_ENTRIES(route));
  kernel.field("form", &Problem::form);
  kernel.field("batch", &Problem::batch);
  kernel.field("inputs", &Problem::inputs);
  kernel.field("outputs", &Problem::outputs);
  kernel.field("in_dim", &Problem::in_dim);
  kernel.field("out_dim", &Problem::out_dim);
  kernel.field("iterations", &Problem::iterations);
  kernel.field("activation", &Problem::activation);
  kernel.field("over_inputs", &Problem::over_inputs);
  kernel.field("mask_after_softmax", &Problem::mask_after_softmax);
  kernel.field("detach", &Problem::detach);
  kernel.field("leaky", &Problem::leaky);
  kernel.field("accumulate", &Problem::accumulate);
  kernel.field("batch_mean", &Problem::batch_mean);
  kernel.field("returns_coupling", &Problem::returns_coupling);
  kernel.field("allow_tf32", &Problem::allow_tf32);
  kernel.field("precision", &Problem::precision);
  kernel.field("plan", &Problem::plan);
  kernel.field("u", &Problem::u);
  kernel.field("weight", &Problem::weight);
  kernel.field("bias", &Problem::bias);
  kernel.field("logits", &Problem::logits);
  kernel.field("logits_sample_stride", &Problem::logits_sample_stride);
  kernel.field("logits_input_stride", &Problem::logits_input_stride);
  kernel.field("logits_output_stride", &Problem::logits_output_stride);
  kernel.field("input_mask", &Problem::input_mask);
  kernel.field("output_mask", &Problem::output_mask);
  kernel.field("state", &Problem::state);
  kernel.field("state_bytes", &Problem::state_bytes);
  kernel.field("keeps_every_iteration", &Problem::keeps_every_iteration);
  kernel.field("v", &Problem::v);
  kernel.field("coupling", &Problem::coupling);
  kernel.field("grad_v", &Problem::grad_v);
  kernel.field("grad_coupling", &Problem::grad_coupling);
  kernel.field("grad_u", &Problem::grad_u);
  kernel.field("grad_weight", &Problem::grad_weight);
  kernel.field("grad_bias", &Problem::grad_bias);
  kernel.field("grad_logits", &Problem::grad_logits);
  kernel.field("weight_left", &Problem::weight_left);
  kernel.field("weight_right", &Problem::weight_right);
#ifdef HCAPS_CUDA_KERNELS
  module.def("route_plans", &cuda::route_plans);
#endif
}

}  // namespace hcaps
