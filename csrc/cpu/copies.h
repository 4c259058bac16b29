// Moves numbers between the caller's tensors and the kernels' buffers, converting them on the way.
#pragma once

#include "cpu/simd.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class T>
HCAPS_INLINE void fill(T* target, Index count, T value = 0) {
  for (Index n = 0; n < count; n++) target[n] = value;
}

template <class To, class From>
HCAPS_INLINE void convert(To* __restrict target, const From* __restrict source, Index count) {
  Index n = 0;
  // Rows are often a vector or two long, where a call of memcpy would cost more than the copy.
  for (; n + 8 <= count; n += 8) {
    if constexpr (std::is_same_v<To, From>) {
      memcpy(target + n, source + n, 8 * sizeof(To));
      asm("" ::: "memory");
    } else {
      for (int lane = 0; lane < 8; lane++) target[n + lane] = source[n + lane];
    }
  }
  for (; n < count; n++) target[n] = source[n];
}

// Reads `count` numbers, and pads them with zeros to `padded`.
template <class T>
HCAPS_INLINE void read_row(T* target, const Tensor& source, Index offset, Index count, Index padded = 0) {
  with_elements<T>(source,
                   [&](const auto* elements) HCAPS_LAMBDA { convert(target, elements + offset, count); });
  fill(target + count, padded - count);
}

template <class T>
HCAPS_INLINE void write_row(const Tensor& target, Index offset, const T* source, Index count) {
  with_elements<T>(target, [&](auto* elements) HCAPS_LAMBDA { convert(elements + offset, source, count); });
}

// A tile holds `Width` vectors of samples for each of its columns. These two turn a tile into the rows of a
// tensor, `pitch` apart from `offset` on, and back. Samples past `rows` read as zeros.
template <int Width, class T>
void read_tile(T* tile, const Tensor& source, Index offset, Index pitch, Index rows, Index columns) {
  constexpr int kSide = kLanes<T>;
  for (int part = 0; part < Width; part++) {
    for (Index column = 0; column < columns; column += kSide) {
      const Index count = smaller(kSide, columns - column);
      Vector<T> square[kSide] = {};
      for (Index row = 0; row < smaller(kSide, rows - part * kSide); row++) {
        const Index start = offset + (part * kSide + row) * pitch + column;
        read_row(reinterpret_cast<T*>(square + row), source, start, count);
      }
      transpose(square);
      for (Index n = 0; n < count; n++) vectors(tile)[(column + n) * Width + part] = square[n];
    }
  }
}

template <int Width, class T>
void write_tile(const Tensor& target, Index offset, Index pitch, const T* tile, Index rows, Index columns) {
  constexpr int kSide = kLanes<T>;
  for (int part = 0; part < Width; part++) {
    for (Index column = 0; column < columns; column += kSide) {
      const Index count = smaller(kSide, columns - column);
      Vector<T> square[kSide] = {};
      for (Index n = 0; n < count; n++) square[n] = vectors(tile)[(column + n) * Width + part];
      transpose(square);
      for (Index row = 0; row < smaller(kSide, rows - part * kSide); row++) {
        const Index start = offset + (part * kSide + row) * pitch + column;
        write_row(target, start, reinterpret_cast<const T*>(square + row), count);
      }
    }
  }
}

}  // namespace hcaps::cpu::HCAPS_ISA
