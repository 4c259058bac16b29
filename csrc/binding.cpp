// The Python module: each family's kernel, and what describes the build.
#include "dynamic/bind.h"
#include "em/bind.h"
#include "platform/cpu/peak.h"
#include "softmax/bind.h"
#include "squash/bind.h"
#include "votes/bind.h"

#ifndef HCAPS_CUDA_KERNELS
#include "why_no_cuda.h"  // written by cmake/cuda.cmake
#endif

namespace hcaps {
extern const char* const kSourceHash;  // written by core.cmake
}

using namespace hcaps;

PYBIND11_MODULE(_core, module) {
  module.attr("SOURCE_HASH") = kSourceHash;
  module.attr("MAX_CAPSULE_DIM") = kMaxCapsuleDim;
  module.attr("MAX_CAPSULES") = kMaxCapsules;
  module.attr("MAX_PAIRS") = kMaxPairs;
  module.attr("CUDA_VERSION") = HCAPS_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = HCAPS_CUDA_ARCHITECTURES;
  // Masks are read as bytes, whatever their type says.
  bind_enum<Dtype>(module, "DTYPES",
                   {{"float32", Dtype::kFloat32},
                    {"float64", Dtype::kFloat64},
                    {"bfloat16", Dtype::kBFloat16},
                    {"float16", Dtype::kFloat16},
                    {"bool", Dtype{}}});

  module.attr("PROBLEMS") = py::dict();
  bind_squash(module);
  bind_softmax(module);
  bind_votes(module);
  bind_dynamic(module);
  bind_em(module);

  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("instruction_set", &cpu::instruction_set);
  module.def("use_instruction_set", &cpu::use_instruction_set);
  module.def("is_threaded", &cpu::is_threaded);
  module.def("profile_cpu", &cpu::profile);
  module.def("run_multiply_adds", &cpu::run_multiply_adds);
#ifdef HCAPS_CUDA_KERNELS
  module.def("cuda_obstacle", &cuda::obstacle);
#else
  module.attr("WHY_NO_CUDA") = HCAPS_WHY_NO_CUDA;
#endif
}
