// The processor's peak arithmetic rate, from which the benchmarks work out their floor.
#pragma once

namespace hcaps::cpu {

// Spends a few milliseconds on nothing but float32 multiply-adds, and returns the number of operations, two
// for each multiply-add. The caller times it.
double run_multiply_adds(int threads);

}  // namespace hcaps::cpu
