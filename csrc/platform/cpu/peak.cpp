#include "platform/cpu/peak.h"

#include "platform/cpu/api.h"
#include "platform/cpu/tasks.h"

namespace hcaps::cpu {
namespace {

constexpr int kSteps = 20'000, kTasksPerThread = 32;

// Enough independent sums to hide the latency of every multiply-add unit, and few enough to stay in
// registers.
#ifdef __aarch64__
constexpr int kChains = 24;
#else
constexpr int kChains = 12;
#endif

typedef float Floats4 __attribute__((vector_size(16)));
typedef float Floats8 __attribute__((vector_size(32)));
typedef float Floats16 __attribute__((vector_size(64)));

template <class Vector>
HCAPS_INLINE void multiply_add() {
  // Volatile, so that the compiler can neither work the result out nor drop it.
  volatile float opaque = 0.5f;
  const Vector half = opaque - Vector{};
  Vector sums[kChains];
  for (Vector& sum : sums) {
    sum = opaque - Vector{};
  }
  for (int step = 0; step < kSteps; step++) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; chain++) {
      sums[chain] = sums[chain] * half + half;
    }
  }
  Vector total{};
  for (const Vector& sum : sums) {
    total += sum;
  }
  for (unsigned lane = 0; lane < sizeof(Vector) / sizeof(float); lane++) {
    opaque = total[lane];
  }
}

struct Loop {
  void (*run)();
  int lanes;
};

#ifdef HCAPS_X86_KERNELS
__attribute__((target("avx2,fma"))) void multiply_add_avx2() { multiply_add<Floats8>(); }
__attribute__((target("avx512f,fma"))) void multiply_add_avx512() { multiply_add<Floats16>(); }
#endif

Loop widest_loop() {
#ifdef HCAPS_X86_KERNELS
  if (chosen_build() == Build::kAvx512) {
    return {multiply_add_avx512, 16};
  }
  if (chosen_build() == Build::kAvx2) {
    return {multiply_add_avx2, 8};
  }
#endif
  return {[] { multiply_add<Floats4>(); }, 4};
}

}  // namespace

double run_multiply_adds(int threads) {
  const Loop loop = widest_loop();
  const Index tasks = Index{threads} * kTasksPerThread;
  parallel_for("multiply-adds", threads, tasks, [&](Index, int) { loop.run(); });
  return 2.0 * tasks * kSteps * kChains * loop.lanes;
}

}  // namespace hcaps::cpu
