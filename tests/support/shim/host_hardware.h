// Stands in for csrc/platform/cuda/hardware.cuh, so that the CUDA sources run on the host: a fiber for each
// thread, with barriers, shuffles and matrix instructions as the places where fibers meet. It proves logic,
// not speed or hardware behaviour.
#pragma once

#include <math.h>

#include <functional>
#include <stdexcept>
#include <typeinfo>

#include "platform/cuda/api.h"
#include "platform/cuda/device.h"

#define HCAPS_DEVICE inline
#define HCAPS_UNROLL
#define HCAPS_UNROLL_BY(factor)
#define HCAPS_TALLY shim::tally(std::integral_constant<unsigned, tally_number(__FILE__, __LINE__)>::value)

// With the numbers of CUDA's driver_types.h.
enum cudaError_t {
  cudaErrorStubLibrary = 34,
  cudaErrorInsufficientDriver = 35,
  cudaErrorCallRequiresNewerDriver = 36,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorInvalidKernelImage = 200,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorInvalidPtx = 218,
  cudaErrorJitCompilerNotFound = 221,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorJitCompilationDisabled = 223,
  cudaErrorSystemDriverMismatch = 803,
  cudaErrorCompatNotSupportedOnDevice = 804,
};

namespace hcaps::cuda {

struct Coordinate {
  unsigned x;
};
extern Coordinate threadIdx, blockIdx, blockDim;

// A place in the sources. Threads that meet must have come to the same one.
struct Site {
  const char* file;
  int line;

  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  bool operator==(const Site& other) const { return line == other.line && file == other.file; }
};

namespace shim {

struct KernelRecord {
  std::string name;
  int (*max_threads)(bool copies_take_registers);
  int capability;
  long launches = 0;
};

KernelRecord* enrol(const std::type_info& kernel, int (*max_threads)(bool), int capability);
// Set when the module loads, for every kernel that the sources could launch.
template <class Kernel>
inline KernelRecord* const kRecord = enrol(typeid(Kernel), Kernel::max_threads, Kernel::kCapability);

void run_grid(KernelRecord& kernel, unsigned blocks, int threads, int shared_bytes,
              const std::function<void()>& body);
void fail_if_told_to();
void tally(unsigned number);
// Checks an access's alignment, and counts it.
void note_access(const void* address, int bytes, bool writes);

}  // namespace shim

Device describe_device(int device);
inline void enter_device(int) {}

template <class Kernel, class Arguments>
void require_kernel() {
  shim::fail_if_told_to();
}

template <class Kernel, class Arguments>
void enqueue(unsigned blocks, int threads, int shared_bytes, Queue, const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096 && std::is_trivially_copyable_v<Arguments>);
  shim::run_grid(*shim::kRecord<Kernel>, blocks, threads, shared_bytes, [&] { Kernel::run(arguments); });
}

void __syncthreads(Site site = {});
char* shared_memory();

template <class Value>
Value read_memory(const Value* source) {
  shim::note_access(source, sizeof(Value), false);
  return *source;
}

template <class Value>
void write_memory(Value* target, const Value& value) {
  shim::note_access(target, sizeof(Value), true);
  *target = value;
}

bool copies_take_registers();
class AsyncCopy {
 public:
  void start(void* target, const void* source, bool present, bool wanted = true);
  void finish(void* target, bool wanted = true);

 private:
  void* target_ = nullptr;  // while it is in flight
  char bytes_[16];
};
void wait_for_copies();

// These are in instructions.cpp.
double shuffle_xor(double value, int lanes, Site site = {});
inline float shuffle_xor(float value, int lanes, Site site = {}) {
  return shuffle_xor(double{value}, lanes, site);
}
inline int keep(int value, Site site = {}) { return shuffle_xor(double(value), 0, site); }
inline int warp_index(Site site = {}) { return keep(threadIdx.x / kWarp, site); }
float fast_exp2(float x);
float fast_reciprocal(float x);
Word pack_bfloat16(float first, float second);
void load_matrices(Word (&words)[4], const void* row, Site site = {});
void load_matrices(Word (&words)[2], const void* row, Site site = {});
void load_transposed(Word (&words)[2], const void* row, Site site = {});
void mma_tf32(float (&c)[4], const Word (&a)[4], const Word (&b)[2], Site site = {});
void mma_half(BFloat16, float (&c)[4], const Word (&a)[2], Word b, Site site = {});
void mma_half(Float16, float (&c)[4], const Word (&a)[2], Word b, Site site = {});
void mma_bfloat16_deep(float (&c)[4], const Word (&a)[4], const Word (&b)[2], Site site = {});

}  // namespace hcaps::cuda
