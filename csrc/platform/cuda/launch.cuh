// Checked launches.
#pragma once

#include "platform/cuda/hardware.cuh"

namespace hcaps::cuda {

// A kernel is a class with these launch bounds and a device function `run(arguments)`. It is left out of the
// builds for GPUs under `Capability`. Where copies take registers, a kernel may need smaller blocks.
template <int MaxThreads, int MinBlocks = 1, int Capability = 75, int MaxThreadsWithCopies = MaxThreads>
struct Bounds {
  static constexpr int kMaxThreads = MaxThreads, kMinBlocks = MinBlocks, kCapability = Capability;

  HCAPS_INLINE static constexpr int max_threads(bool copies_take_registers) {
    return copies_take_registers ? MaxThreadsWithCopies : MaxThreads;
  }
};

// Grids are one-dimensional, since the other two axes end at 65,535.
template <class Kernel, class Arguments>
void launch(Index blocks, int threads, Index shared_bytes, Queue queue, const Arguments& arguments) {
  if (blocks > 0x7fffffff) {
    throw std::invalid_argument("the routing needs more than 2^31 CUDA blocks");
  }
  enqueue<Kernel>(unsigned(blocks), threads, int(shared_bytes), queue, arguments);
}

// Calls `body` with a value of the type of the arithmetic.
template <class Body>
void with_real(bool is_double, Body body) {
  is_double ? body(double{}) : body(float{});
}

HCAPS_INLINE int power_of_two_above(Index count) {
  int power = 1;
  while (power < count) {
    power *= 2;
  }
  return power;
}

HCAPS_DEVICE Index global_thread() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }

HCAPS_INLINE int least(int a, int b) { return a < b ? a : b; }

template <class T>
HCAPS_DEVICE T* shared_at(int bytes) {
  return reinterpret_cast<T*>(shared_memory() + bytes);
}

HCAPS_DEVICE Index keep_wide(Index value) {
  const unsigned low = keep(value);
  return Index(std::uint64_t{unsigned(keep(value >> 32))} << 32 | low);
}

// The bytes of `count` numbers, kept in a register.
template <class T>
HCAPS_DEVICE int kept(int count) {
  return keep(count * sizeof(T));
}

template <class T>
HCAPS_DEVICE T* moved(T* pointer, Index bytes) {
  return reinterpret_cast<T*>(
      reinterpret_cast<std::conditional_t<std::is_const_v<T>, const char, char>*>(pointer) + bytes);
}

template <int Count, class Body>
HCAPS_DEVICE void unrolled(Body body) {
  HCAPS_UNROLL
  for (int index = 0; index < Count; index++) {
    body(index);
  }
}

}  // namespace hcaps::cuda
