// Loads and stores of several adjacent numbers at once.
#pragma once

#include "platform/cuda/launch.cuh"

namespace hcaps::cuda {

template <class T, int Count>
struct alignas(Count * sizeof(T) < 16 ? Count * sizeof(T) : 16) Packet {
  T values[Count];

  HCAPS_DEVICE T& operator[](int index) { return values[index]; }
  HCAPS_DEVICE const T& operator[](int index) const { return values[index]; }

  HCAPS_DEVICE Packet operator+(Packet other) const {
    unrolled<Count>([&](int index) { other[index] += values[index]; });
    return other;
  }

  template <class Other>
  HCAPS_DEVICE Packet<Other, Count> as() const {
    Packet<Other, Count> result;
    unrolled<Count>([&](int index) { result[index] = values[index]; });
    return result;
  }
};

template <class T>
using Quad = Packet<T, 4>;

template <int Count, class T>
HCAPS_DEVICE Packet<T, Count> load_packet(const T* source) {
  return read_memory(reinterpret_cast<const Packet<T, Count>*>(source));
}

template <class Element, class T, int Count>
HCAPS_DEVICE void store_packet(Element* target, const Packet<T, Count>& packet) {
  write_memory(reinterpret_cast<Packet<Element, Count>*>(target), packet.template as<Element>());
}

// An `AsyncCopy` of four numbers.
template <class T>
class QuadCopy {
  static constexpr int kParts = sizeof(T) / 4;

 public:
  HCAPS_DEVICE void start(T* target, const T* source, bool present, bool wanted) {
    unrolled<kParts>([&](int k) { parts_[k].start(target + 2 * k, source + 2 * k, present, wanted); });
  }
  HCAPS_DEVICE void finish(T* target, bool wanted) {
    unrolled<kParts>([&](int k) { parts_[k].finish(target + 2 * k, wanted); });
  }

 private:
  AsyncCopy parts_[kParts];
};

HCAPS_INLINE bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

// A caller's tensor as rows of any width and alignment, four numbers at a time.
template <class T>
struct Rows {
  Tensor tensor;
  int width;

  // All loads start before the first is used. `row(n)` is negative for a row that reads as zeros.
  template <int Count, class Row>
  HCAPS_DEVICE void read(Quad<T> (&quads)[Count], Row row, int column) const {
    with_elements<T>(tensor, [&](const auto* elements) {
      HCAPS_TALLY;
      Quad<std::decay_t<decltype(*elements)>> raw[Count] = {};
      if (is_whole()) {
        unrolled<Count>([&](int n) {
          if (const Index index = row(n); index >= 0) {
            raw[n] = load_packet<4>(elements + index * width + column);
          }
        });
      } else {
        HCAPS_TALLY;
        unrolled<Count>([&](int n) {
          const Index index = row(n);
          unrolled<4>([&](int k) {
            if (index >= 0 && column + k < width) {
              raw[n][k] = read_memory(elements + index * width + column + k);
            }
          });
        });
      }
      unrolled<Count>([&](int n) { quads[n] = raw[n].template as<T>(); });
    });
  }

  HCAPS_DEVICE Quad<T> read(Index row, int column) const {
    Quad<T> quad[1];
    read(quad, [&](int) { return row; }, column);
    return quad[0];
  }

  HCAPS_DEVICE void write(Index row, int column, const Quad<T>& quad) const {
    with_elements<T>(tensor, [&](auto* elements) {
      HCAPS_TALLY;
      elements += row * width + column;
      if (is_whole()) {
        return store_packet(elements, quad);
      }
      HCAPS_TALLY;
      unrolled<4>([&](int k) {
        if (column + k < width) {
          store_packet(elements + k, Packet<T, 1>{{quad[k]}});
        }
      });
    });
  }

 private:
  HCAPS_DEVICE bool is_whole() const { return width % 4 == 0 && is_aligned(tensor); }
};

// The sum of `count` values that lie `stride` numbers apart, in their order, with eight loads in flight.
template <int Width, class T>
HCAPS_DEVICE Packet<T, Width> sum_parts(const T* source, Index stride, int count) {
  Packet<T, Width> sum{};
  HCAPS_UNROLL_BY(1)
  for (; count > 0; count -= 8) {
    HCAPS_TALLY;
    Packet<T, Width> values[8] = {};
    unrolled<8>([&](int k) {
      if (k < count) {
        values[k] = load_packet<Width>(source);
      }
      source += stride;
    });
    unrolled<8>([&](int k) { sum = sum + values[k]; });
  }
  return sum;
}

}  // namespace hcaps::cuda
