// Everything that only a GPU can do: launches and inline PTX. The tests swap this one file for a host
// version, and run all the other CUDA sources as they are.
#pragma once

#ifdef HCAPS_HOST_SHIM
#include "host_hardware.h"
#else

#include <cuda_runtime.h>

#include "platform/cuda/api.h"
#include "platform/cuda/device.h"

#define HCAPS_DEVICE __device__ __forceinline__
#define HCAPS_UNROLL _Pragma("unroll")
#define HCAPS_PRAGMA(text) _Pragma(#text)
#define HCAPS_UNROLL_BY(factor) HCAPS_PRAGMA(unroll factor)

// Marks a hot loop or branch for benchmarks/counts.py, which finds it in the SASS and counts its runs in the
// host shim. It is nothing in the product.
#ifdef HCAPS_TALLIES
#define HCAPS_TALLY asm volatile("pmevent.mask %0;" ::"n"(tally_number(__FILE__, __LINE__)))
#else
#define HCAPS_TALLY
#endif

namespace hcaps::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) {
    return;
  }
  cudaGetLastError();  // so that the next launch is not blamed
  throw Error(status, cudaGetErrorString(status));
}

inline int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// A little under the limit, which also has to cover what the compiler gives a kernel statically.
inline int shared_per_block(int device) {
  return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - 2048;
}

inline Device describe_device(int device) {
  return {attribute(cudaDevAttrMultiProcessorCount, device),
          10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
              attribute(cudaDevAttrComputeCapabilityMinor, device),
          shared_per_block(device), attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)};
}

// Makes the device current for this library's own CUDA runtime.
inline void enter_device(int device) {
  int current = -1;
  check(cudaGetDevice(&current));
  if (current != device) {  // setting it would replace the caller's context with the primary one
    check(cudaSetDevice(device));
  }
}

// Before compute capability 8.0, which is to say on a T4, an `AsyncCopy` holds its bytes in registers.
HCAPS_INLINE constexpr bool copies_take_registers() {
#if __CUDA_ARCH__ >= 800
  return false;
#else
  return true;
#endif
}

template <class Kernel, class Arguments>
__global__ void __launch_bounds__(Kernel::max_threads(copies_take_registers()), Kernel::kMinBlocks)
    entry(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__
  if constexpr (10 * Kernel::kCapability <= __CUDA_ARCH__) {
    Kernel::run(arguments);
  } else {
    __trap();
  }
#endif
}

template <class Kernel, class Arguments>
void require_kernel() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, entry<Kernel, Arguments>));
}

template <class Kernel, class Arguments>
void enqueue(unsigned blocks, int threads, int shared_bytes, Queue queue, const Arguments& arguments) {
  const auto kernel = entry<Kernel, Arguments>;
  // Always the same limit, so that threads launching different shapes cannot undo each other's.
  if (shared_bytes > 47 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_per_block(queue.device)));
  }
  kernel<<<blocks, threads, shared_bytes, reinterpret_cast<cudaStream_t>(queue.stream)>>>(arguments);
  check(cudaGetLastError());
}

HCAPS_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// The compiler may split the copy of a struct, but not that of its own vector types.
template <class Value, int Bytes = sizeof(Value)>
using Whole = std::conditional_t<
    std::is_arithmetic_v<Value>, Value,
    std::conditional_t<Bytes == 4, unsigned,
                       std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 16, uint4, Value>>>>;

// One access to global or shared memory, which the shim can count.
template <class Value>
HCAPS_DEVICE Value read_memory(const Value* source) {
  return bit_cast<Value>(*reinterpret_cast<const Whole<Value>*>(source));
}

template <class Value>
HCAPS_DEVICE void write_memory(Value* target, const Value& value) {
  *reinterpret_cast<Whole<Value>*>(target) = bit_cast<Whole<Value>>(value);
}

template <class T>
HCAPS_DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(0xffffffffu, value, lanes);
}

// The same number, which ptxas then holds in a register, and does not work out again in each turn of a loop.
// The whole warp calls this, and the next.
HCAPS_DEVICE int keep(int value) { return __shfl_xor_sync(0xffffffffu, value, 0); }

// In a form that ptxas knows to be the same in all lanes.
HCAPS_DEVICE int warp_index() { return __shfl_sync(0xffffffffu, threadIdx.x / kWarp, 0); }

// A copy of 16 aligned bytes from global to shared memory, which is in flight from `start` until `finish` and
// `wait_for_copies`. On a T4 the bytes arrive in registers, and `finish` stores them.
class AsyncCopy {
 public:
  // Does nothing unless it is `wanted`. Where the source is not `present`, it is not read, and the target
  // gets zeros.
  HCAPS_DEVICE void start(void* target, const void* source, bool present, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "{ .reg .pred absent, wanted; setp.eq.u32 absent, %2, 0; setp.ne.u32 wanted, %3, 0;"
        "  @wanted cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(
            unsigned(__cvta_generic_to_shared(target))),
        "l"(source), "r"(unsigned(present)), "r"(unsigned(wanted))
        : "memory");
#else
    // Not __ldg, which ptxas moves across barriers, to just before the store.
    if (present && wanted) {
      bytes_ = *static_cast<const uint4*>(source);
    }
#endif
  }

  // Takes the same arguments again, since keeping them would take more registers.
  HCAPS_DEVICE void finish(void* target, bool wanted = true) {
#if __CUDA_ARCH__ < 800
    if (wanted) {
      *static_cast<uint4*>(target) = bytes_;
    }
    bytes_ = {};  // which also frees the registers until the next start
#endif
  }

 private:
  uint4 bytes_{};
};

// Waits for this thread's finished copies; other threads see them after a barrier.
HCAPS_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Both are good to about two units in the last place, and flush subnormal results to zero.
HCAPS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HCAPS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The rest needs compute capability 8.0. Below, g = lane / 4 and t = lane % 4, and a register with two 16-bit
// numbers has the first in its low half.

HCAPS_DEVICE Word pack_bfloat16(float first, float second) {
  Word bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

// Matrices of 8 rows of 16 bytes from shared memory. Lane 8m + r points at row r of matrix m, and a lane gets
// word t of row g of each.
HCAPS_DEVICE void load_matrices(Word (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
}

HCAPS_DEVICE void load_matrices(Word (&words)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
}

// Here a lane gets the 16-bit numbers (2t, g) and (2t + 1, g).
HCAPS_DEVICE void load_transposed(Word (&words)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
}

// In c += a b, a lane holds the (row, column) entries (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1) of c.
//   a, 16 x 8: (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)        b, 8 x 8: (t, g) (t + 4, g)
// The low 13 bits of an operand are ignored.
HCAPS_DEVICE void mma_tf32(float (&c)[4], const Word (&a)[4], const Word (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// In pairs that start at   a, 16 x 8: (g, 2t) (g + 8, 2t)        b, 8 x 8: (2t, g)
HCAPS_DEVICE void mma_half(BFloat16, float (&c)[4], const Word (&a)[2], Word b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

HCAPS_DEVICE void mma_half(Float16, float (&c)[4], const Word (&a)[2], Word b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(b));
}

// a, 16 x 16: (g, 2t) (g + 8, 2t) (g, 2t + 8) (g + 8, 2t + 8)        b, 16 x 8: (2t, g) (2t + 8, g)
HCAPS_DEVICE void mma_bfloat16_deep(float (&c)[4], const Word (&a)[4], const Word (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace hcaps::cuda

#endif
