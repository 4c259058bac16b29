// The two matrix-vector products of the direct forms. A matrix is rows of `width` vectors, zero-padded.
#pragma once

#include "cpu/simd.h"

namespace hcaps::cpu::HCAPS_ISA {

// result[n] = rows[n] . probe, for a `count` that is a multiple of the lanes.
template <class T>
void dot_rows(T* result, const T* rows, Index count, int width, const T* probe) {
  for (Index first = 0; first < count; first += kLanes<T>) {
    const Vector<T>* block = vectors(rows) + first * width;
    Vector<T> sums[kLanes<T>] = {};
    for (int part = 0; part < width; part++) {
      HCAPS_UNROLL
      for (int n = 0; n < kLanes<T>; n++) sums[n] += block[n * width + part] * vectors(probe)[part];
    }
    store_vector(result + first, sum_each(sums));
  }
}

// result = sum over n of factors[n] rows[n], for a `count` that is a multiple of two.
template <class T>
void combine_rows(T* result, const T* rows, Index count, int width, const T* factors) {
  constexpr Index kChain = 128;  // short chains, added together, keep long sums accurate
  in_blocks<4>(width, [&](auto size, int first) HCAPS_LAMBDA {
    constexpr int kParts = decltype(size)::value;
    Vector<T> total[kParts] = {};
    for (Index start = 0; start < count; start += kChain) {
      Vector<T> even[kParts] = {}, odd[kParts] = {};
      for (Index n = start; n < smaller(count, start + kChain); n += 2) {
        const Vector<T>* row = vectors(rows) + n * width + first;
        HCAPS_UNROLL
        for (int part = 0; part < kParts; part++) {
          even[part] += factors[n] * row[part];
          odd[part] += factors[n + 1] * row[width + part];
        }
      }
      HCAPS_UNROLL
      for (int part = 0; part < kParts; part++) total[part] += even[part] + odd[part];
    }
    HCAPS_UNROLL
    for (int part = 0; part < kParts; part++) vectors(result)[first + part] = total[part];
  });
}

}  // namespace hcaps::cpu::HCAPS_ISA
