// How a family shows its kernel to Python: a problem whose fields are set by name, and an entry for each
// device. The module links no torch, and asks a tensor, which is already checked, only for its address and
// dtype.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <memory>
#include <string_view>
#include <unordered_map>

#include "common/shapes.h"
#include "platform/cpu/api.h"
#include "platform/cpu/pages.h"
#include "platform/cuda/api.h"

namespace pybind11::detail {

template <>
struct type_caster<hcaps::Tensor> {
  PYBIND11_TYPE_CASTER(hcaps::Tensor, const_name("tuple[int, int]"));

  bool load(handle source, bool) {
    const auto [address, dtype] = source.cast<std::pair<std::uintptr_t, int>>();
    value = {reinterpret_cast<void*>(address), static_cast<hcaps::Dtype>(dtype)};
    return true;
  }
  static handle cast(const hcaps::Tensor& tensor, return_value_policy, handle) {
    return make_tuple(reinterpret_cast<std::uintptr_t>(tensor.data), int(tensor.dtype)).release();
  }
};

}  // namespace pybind11::detail

namespace hcaps {

namespace py = pybind11;

// An enum travels as its number, which Python finds in a dictionary of the module.
template <class Enum>
void bind_enum(py::module_& module, const char* name,
               std::initializer_list<std::pair<const char*, Enum>> values) {
  py::dict numbers;
  for (const auto& [key, value] : values) {
    numbers[key] = int(value);
  }
  module.attr(name) = numbers;
}

inline py::object call_method(py::handle object, PyObject* name) {
  PyObject* result = PyObject_CallMethodObjArgs(object.ptr(), name, nullptr);
  return result ? py::reinterpret_steal<py::object>(result) : throw py::error_already_set();
}

inline void* address_of(py::handle tensor) {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  return PyLong_AsVoidPtr(call_method(tensor, data_ptr).ptr());
}

// Runs `body(allocator)` without the GIL. `allocate(bytes)` returns a tensor.
template <class Body>
void with_workspace(py::handle allocate, Body body) {
  py::object block;
  const py::gil_scoped_release without_gil;
  body([&](std::size_t bytes) {
    const py::gil_scoped_acquire with_gil;
    block = py::none();  // first, so that two workspaces never add up
    block = allocate(bytes);
    return reinterpret_cast<std::uintptr_t>(address_of(block));
  });
}

template <class Problem>
class KernelBinding {
 public:
  using CpuEntry = void (*)(const Problem&, int threads, const Allocator&);
  using CudaEntry = void (*)(const Problem&, cuda::Queue, const Allocator&);

  // `builds` are in the order of cpu::Build.
  KernelBinding(py::module_& module, const std::string& name, std::array<CpuEntry, 3> builds,
                CudaEntry on_cuda)
      : problem_(module, (name + "_problem").c_str(), py::module_local()) {
    module.attr("PROBLEMS")[name.c_str()] = problem_.def(py::init());
    // A copy, since threads share the problem that Python has cached. Unless it is named in `strided`, a
    // tensor is made contiguous, and the dictionary keeps that copy alive.
    const auto with_tensors = [members = tensors_](Problem problem, const py::dict& tensors,
                                                   const py::tuple& strided, const py::dict& dtypes) {
      static PyObject *const contiguous = PyUnicode_InternFromString("contiguous"),
                             *const dtype = PyUnicode_InternFromString("dtype");
      for (const auto& [key, given] : tensors) {
        if (!given.is_none()) {
          const py::object tensor = PySequence_Contains(strided.ptr(), key.ptr())
                                        ? py::reinterpret_borrow<py::object>(given)
                                        : call_method(given, contiguous);
          tensors[key] = tensor;
          problem.*members->at(PyUnicode_AsUTF8(key.ptr())) = {
              address_of(tensor), Dtype(PyLong_AsLong(py::object(dtypes[tensor.attr(dtype)]).ptr()))};
        }
      }
      return problem;
    };
    problem_.def("with_tensors", with_tensors);
    const auto run_cpu = [builds](const Problem& problem, int threads, py::handle allocate) {
      with_workspace(allocate, [&](const auto& take) {
        builds[int(cpu::chosen_build())](problem, threads, [&](std::size_t bytes) {
          const std::uintptr_t address = take(bytes);
          cpu::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
          return address;
        });
      });
    };
    module.def((name + "_cpu").c_str(), run_cpu);
    const auto run_cuda = [on_cuda](const Problem& problem, int device, std::uintptr_t stream,
                                    py::handle allocate) {
      try {
        with_workspace(allocate, [&](const auto& take) { on_cuda(problem, {device, stream}, take); });
      } catch (const cuda::Error& error) {
        if (error.code == cuda::Error::kOutOfMemory) {
          throw std::bad_alloc();
        }
        throw;
      }
    };
    if (on_cuda) {
      module.def((name + "_cuda").c_str(), run_cuda);
    }
  }

  template <class Field, class Owner>
  KernelBinding& field(const char* name, Field Owner::* member) {
    using InPython = std::conditional_t<std::is_enum_v<Field>, int, Field>;
    const auto set = [member](Problem& problem, py::handle value) {
      problem.*member = Field(value.cast<InPython>());
    };
    if constexpr (std::is_same_v<Field, Tensor>) {
      tensors_->emplace(name, member);
    }
    problem_.def_property(name, [member](const Problem& problem) { return InPython(problem.*member); }, set);
    return *this;
  }

  KernelBinding& axis_fields() {
    field("outer", &Problem::outer).field("length", &Problem::length).field("inner", &Problem::inner);
    return field("values", &Problem::values).field("grad", &Problem::grad).field("result", &Problem::result);
  }

 private:
  using TensorMembers = std::unordered_map<std::string_view, Tensor Problem::*>;

  py::class_<Problem> problem_;
  const std::shared_ptr<TensorMembers> tensors_ = std::make_shared<TensorMembers>();
};

}  // namespace hcaps

// Declares a kernel's entry points, which its family defines in cpu/ for each build, and in cuda/.
#define HCAPS_DECLARE_CPU_KERNEL(build, name, Problem) \
  namespace hcaps::cpu::build {                        \
  void name(const Problem&, int, const Allocator&);    \
  }
#define HCAPS_DECLARE_KERNEL(name, Problem)           \
  HCAPS_DECLARE_CPU_KERNEL(baseline, name, Problem)   \
  HCAPS_DECLARE_CPU_KERNEL(avx2, name, Problem)       \
  HCAPS_DECLARE_CPU_KERNEL(avx512, name, Problem)     \
  namespace hcaps::cuda {                             \
  void name(const Problem&, Queue, const Allocator&); \
  }

#ifdef HCAPS_X86_KERNELS
#define HCAPS_CPU_ENTRIES(name) {cpu::baseline::name, cpu::avx2::name, cpu::avx512::name}
#else
#define HCAPS_CPU_ENTRIES(name) {cpu::baseline::name}
#endif
#ifdef HCAPS_CUDA_KERNELS
#define HCAPS_CUDA_ENTRY(name) cuda::name
#else
#define HCAPS_CUDA_ENTRY(name) nullptr
#endif
// The arguments of a KernelBinding.
#define HCAPS_ENTRIES(name) #name, HCAPS_CPU_ENTRIES(name), HCAPS_CUDA_ENTRY(name)
