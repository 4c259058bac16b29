// Small matrix products, for operands whose rows are whole vectors long.
#pragma once

#include "platform/cpu/simd.h"

namespace hcaps::cpu::HCAPS_ISA {

// A matrix that is read a number at a time. Its columns may come in blocks of as many as a vector has lanes.
template <class T>
struct Factors {
  const T* data;
  Index row_stride, column_stride;
  Index block_stride = column_stride * kLanes<T>;
};

// A matrix that is used a vector at a time.
template <class T>
struct VectorRows {
  T* data;
  Index row_stride;
  Index vector_stride = 0;  // 0: side by side
};

// result (+)= left right, where the result has `rows` rows of `width` vectors, and the sum has `steps` terms.
template <class T>
HCAPS_NOINLINE void multiply(const VectorRows<T>& result, const Factors<T>& left,
                             const VectorRows<const T>& right, Index rows, int width, Index steps,
                             bool adds = false) {
  using V = Vector<T>;
  constexpr Index kChain = 128;  // short chains, added together, keep long sums accurate
  constexpr Index kSide = kLanes<T>;
  const Index result_stride = result.vector_stride ? result.vector_stride : kSide;
  const Index right_stride = right.vector_stride ? right.vector_stride : kSide;
  for (Index start = 0; start == 0 || start < steps; start += kChain, adds = true) {
    const Index end = smaller(steps, start + kChain);
    in_blocks<(kVectorBytes == 64 ? 4 : 2)>(width, [&](auto parts, int first_part) HCAPS_LAMBDA {
      in_blocks<4>(rows, [&](auto height, int first_row) HCAPS_LAMBDA {
        // Small blocks take two steps at once, to keep more sums in flight.
        constexpr int kHeight = decltype(height)::value, kParts = decltype(parts)::value;
        constexpr bool kInTwos = kHeight * kParts < 8;
        V sums[kHeight][kParts] = {}, others[kHeight][kParts] = {};
        const T* values = right.data + start * right.row_stride + first_part * right_stride;
        for (Index step = start; step < end; step += kLanes<T>) {
          const T* factors = left.data + first_row * left.row_stride + step / kLanes<T> * left.block_stride;
          const auto add = [&](V(&block)[kHeight][kParts]) HCAPS_LAMBDA {
            each(block, [&](V& sum, int row, int part) HCAPS_LAMBDA {
              sum += factors[row * left.row_stride] * load_vector<V>(values + part * right_stride);
            });
            factors += left.column_stride;
            values += right.row_stride;
          };
          _Pragma("GCC unroll 1") for (Index count = smaller(kLanes<T>, end - step); count > 0; count--) {
            add(sums);
            if (kInTwos && --count > 0) {
              add(others);
            }
          }
        }
        T* corner = result.data + first_row * result.row_stride + first_part * result_stride;
        each(sums, [&](V sum, int row, int part) HCAPS_LAMBDA {
          T* target = corner + row * result.row_stride + part * result_stride;
          sum = kInTwos ? sum + others[row][part] : sum;
          store_vector(target, adds ? sum + load_vector<V>(target) : sum);
        });
      });
    });
  }
}

}  // namespace hcaps::cpu::HCAPS_ISA
