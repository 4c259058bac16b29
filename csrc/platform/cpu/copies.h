// Moves numbers between the caller's tensors and the kernels' buffers, converting them on the way.
#pragma once

#include "platform/cpu/simd.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class T>
HCAPS_INLINE void fill(T* target, Index count, T value = 0) {
  for (Index n = 0; n < count; n++) {
    target[n] = value;
  }
}

template <class T>
HCAPS_INLINE void copy(T* target, const T* source, Index count) {
  Index n = 0;
  for (; n + kLanes<T> <= count; n += kLanes<T>) {
    store_vector(target + n, load_vector<Vector<T>>(source + n));
    // Rows are often a vector or two long: this stops the compiler from calling memcpy for them.
    asm("" ::: "memory");
  }
  if (n < count) {
    store_first(target + n, load_first(source + n, count - n), count - n);
  }
}

// Pads the target with zeros to whole vectors. It may be the source.
template <class T>
HCAPS_INLINE void copy_padded(T* target, const T* source, Index count) {
  for (Index n = 0; n < count; n += kLanes<T>) {
    store_vector(target + n, load_first(source + n, smaller(kLanes<T>, count - n)));
  }
}

// Adds `count` buffers that lie `pitch` apart to the first, in order. Both sizes are whole vectors.
template <class T>
void add_up(T* first, Index size, Index count, Index pitch) {
  for (Index part = 1; part < count; part++) {
    for (Index n = 0; n < size / kLanes<T>; n++) {
      vectors(first)[n] += vectors(first + part * pitch)[n];
    }
  }
}

// To or from a half type.
template <class To, class From>
HCAPS_NOINLINE void convert(To* __restrict target, const From* __restrict source, Index count) {
  Index n = 0;
  const auto in_steps_of = [&](auto step) HCAPS_LAMBDA {
    for (; n + step <= count; n += step) {
      for (int lane = 0; lane < step; lane++) {
        target[n + lane] = source[n + lane];
      }
    }
  };
  in_steps_of(std::integral_constant<int, 16>{});
  in_steps_of(std::integral_constant<int, 8>{});
  for (int lane = 0; lane < 7 && n < count; lane++, n++) {
    target[n] = source[n];
  }
}

template <class T>
HCAPS_INLINE void convert(T* target, const T* source, Index count) {
  copy(target, source, count);
}

// The rest of a tensor, if there is one.
HCAPS_INLINE Tensor advanced_by_bytes(const Tensor& tensor, Index bytes) {
  return {tensor ? static_cast<char*>(tensor.data) + bytes : nullptr, tensor.dtype};
}
HCAPS_INLINE Tensor advanced(const Tensor& tensor, Index count) {
  return advanced_by_bytes(tensor, count * element_bytes(tensor.dtype));
}

// The tensor's own memory, if it has the type of the arithmetic. Else null.
template <class T>
HCAPS_INLINE T* in_place(const Tensor& tensor, Index offset) {
  return tensor && tensor.dtype == kDtypeOf<T> ? static_cast<T*>(tensor.data) + offset : nullptr;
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

// Numbers to read: in place, or widened into `spare`.
template <class T>
HCAPS_INLINE const T* widened(const Tensor& source, Index offset, Index count, T* spare) {
  if (const T* own = in_place<T>(source, offset); own || !source) {
    return own;
  }
  read_row(spare, source, offset, count);
  return spare;
}

// Part of a tensor: `rows` runs of `columns` numbers, `pitch` apart from `offset` on.
struct Window {
  Tensor tensor;
  Index offset, pitch, rows, columns;
  Index lead = 0;  // if any, the window that lies this far on is fetched while this one is transposed
};

// Transposes `height` rows of `count` numbers into `count` rows of `length`, which zeros fill up.
template <class T>
HCAPS_NOINLINE void turn_square(T* target, Index target_pitch, int length, const T* source,
                                Index source_pitch, int height, int count) {
  const auto run = [&](int length, int height, int count) HCAPS_LAMBDA {
    Vector<T> square[kLanes<T>];
    HCAPS_UNROLL
    for (int row = 0; row < kLanes<T>; row++, source += source_pitch) {
      square[row] = row < height ? load_first(source, count) : Vector<T>{};
    }
    transpose(square);
    HCAPS_UNROLL
    for (int row = 0; row < kLanes<T>; row++, target += target_pitch) {
      if (row < count) {
        store_first(target, square[row], length);
      }
    }
  };
  const bool is_whole = height == kLanes<T> && count == kLanes<T>;
  is_whole ? run(kLanes<T>, kLanes<T>, kLanes<T>) : run(length, height, count);
}

// Transposes `count` whole squares: a band of a window with `pitch` between its rows, to or from a tile.
template <bool Reads, class T>
HCAPS_INLINE void turn_band(T* band, Index pitch, Index lead, Vector<T>* tile, int width, Index count) {
  constexpr int kSide = kLanes<T>, kPerLine = 64 / kVectorBytes;
  for (Index n = 0; n < count; n++, band += kSide, tile += kSide * width) {
    Vector<T> square[kSide];
    const auto each_row = [&](const auto& body) HCAPS_LAMBDA {
      T* row = as_base(band);
      HCAPS_UNROLL
      for (int m = 0; m < kSide; m++, row += pitch) {
        body(square[m], row, tile[m * width]);
      }
    };
    if (lead && n % kPerLine == 0) {
      each_row([&](Vector<T>&, T* row, Vector<T>&) HCAPS_LAMBDA { prefetch(row + lead); });
    }
    each_row([](Vector<T>& value, T* row, Vector<T>& column)
                 HCAPS_LAMBDA { value = Reads ? load_vector<Vector<T>>(row) : column; });
    transpose(square);
    each_row([](Vector<T>& value, T* row, Vector<T>& column)
                 HCAPS_LAMBDA { Reads ? store_vector(&column, value) : store_vector(row, value); });
  }
}

// Transposes the whole squares of one part of a tile, if that needs no conversion. Returns their columns.
template <bool Reads, class T>
HCAPS_INLINE Index turn_in_place(const Window& window, T* tile, int width, int part) {
  constexpr int kSide = kLanes<T>;
  T* band = in_place<T>(window.tensor, window.offset + part * kSide * window.pitch);
  if (!band || window.rows < (part + 1) * kSide) {
    return 0;
  }
  turn_band<Reads>(band, window.pitch, window.lead, vectors(tile) + part, width, window.columns / kSide);
  return window.columns / kSide * kSide;
}

// A tile is a window transposed: for each column, `width` vectors with a row in each lane. Lanes past the
// window's rows read as zeros.
template <class T>
HCAPS_NOINLINE void read_tile(T* tile, int width, const Window& window) {
  constexpr int kSide = kLanes<T>;
  for (int part = 0; part < width; part++) {
    const int height = clamp(window.rows - part * kSide, 0, kSide);
    for (Index column = turn_in_place<true>(window, tile, width, part); column < window.columns;
         column += kSide) {
      const int count = smaller(kSide, window.columns - column);
      const Index corner = window.offset + part * kSide * window.pitch + column;
      const T* own = in_place<T>(window.tensor, corner);
      T spare[kSide * kSide];
      for (int row = 0; !own && row < height; row++) {
        read_row(spare + row * kSide, window.tensor, corner + row * window.pitch, count);
      }
      turn_square(tile + (column * width + part) * kSide, width * kSide, kSide, own ? own : spare,
                  own ? window.pitch : kSide, height, count);
    }
  }
}

template <class T>
HCAPS_NOINLINE void write_tile(const Window& window, const T* tile, int width) {
  constexpr int kSide = kLanes<T>;
  for (int part = 0; part < width && part * kSide < window.rows; part++) {
    const int height = smaller(window.rows - part * kSide, kSide);
    for (Index column = turn_in_place<false>(window, const_cast<T*>(tile), width, part);
         column < window.columns; column += kSide) {
      const int count = smaller(kSide, window.columns - column);
      const Index corner = window.offset + part * kSide * window.pitch + column;
      T *const own = in_place<T>(window.tensor, corner), spare[kSide * kSide];
      turn_square(own ? own : spare, own ? window.pitch : kSide, count,
                  tile + (column * width + part) * kSide, width * kSide, count, height);
      for (int row = 0; !own && row < height; row++) {
        write_row(window.tensor, corner + row * window.pitch, spare + row * kSide, count);
      }
    }
  }
}

}  // namespace hcaps::cpu::HCAPS_ISA
