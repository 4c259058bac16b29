// Threads that share a sum. Every member gets the same bits, in an order fixed by the team's size. Teams
// that shuffle or synchronise need the whole warp or block to take part, with or without work.
#pragma once

#include "cuda/launch.cuh"

namespace hcaps::cuda {

struct Add {
  template <class T>
  HCAPS_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  HCAPS_DEVICE T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

struct OneThread {
  static constexpr int rank = 0, size = 1;

  template <class T, class Combine>
  HCAPS_DEVICE T reduce(T value, Combine) const {
    return value;
  }
};

// `size` lanes of a warp that lie `spacing` apart; both are powers of two.
struct LaneTeam {
  int rank, size, spacing;

  HCAPS_DEVICE explicit LaneTeam(int size, int spacing = 1)
      : rank(threadIdx.x / spacing % size), size(size), spacing(spacing) {}

  template <class T, class Combine>
  HCAPS_DEVICE T reduce(T value, Combine combine) const {
    for (int distance = 1; distance < size; distance *= 2) {
      value = combine(value, shuffle_xor(value, distance * spacing));
    }
    return value;
  }
};

// The same lane of `size` adjacent warps. Takes one number of shared memory for each thread of the block.
struct WarpTeam {
  int rank, size;

  HCAPS_DEVICE explicit WarpTeam(int size) : rank(threadIdx.x / kWarp % size), size(size) {}

  template <class T, class Combine>
  HCAPS_DEVICE T reduce(T value, Combine combine) const {
    if (size == 1) {
      return value;
    }
    T* slots = reinterpret_cast<T*>(shared_memory()) + (threadIdx.x - rank * kWarp);
    slots[rank * kWarp] = value;
    __syncthreads();
    value = slots[0];
    for (int member = 1; member < size; member++) {
      value = combine(value, slots[member * kWarp]);
    }
    __syncthreads();
    return value;
  }
};

}  // namespace hcaps::cuda
