// Threads that share a sum. Every member gets the same bits, in an order fixed by the team's size. Teams
// that shuffle or synchronise need the whole warp or block to take part, with or without work.
#pragma once

#include "platform/cuda/packets.cuh"

namespace hcaps::cuda {

struct Add {
  template <class T>
  HCAPS_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// Passes over a NaN.
struct Larger {
  HCAPS_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  HCAPS_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

// `size` lanes of a warp that lie `spacing` apart; both are powers of two.
struct LaneTeam {
  int rank, size, spacing;

  HCAPS_DEVICE explicit LaneTeam(int size, int spacing = 1)
      : rank(threadIdx.x / spacing & (size - 1)), size(size), spacing(spacing) {}

  template <class T, class Combine>
  HCAPS_DEVICE T reduce(T value, Combine combine) const {
    HCAPS_UNROLL_BY(1)
    for (int distance = 1; distance < size; distance *= 2) {
      HCAPS_TALLY;
      value = combine(value, shuffle_xor(value, distance * spacing));
    }
    return value;
  }

  template <class T>
  HCAPS_DEVICE Quad<T> add(Quad<T> quad) const {
    HCAPS_UNROLL_BY(1)
    for (int distance = 1; distance < size; distance *= 2) {
      HCAPS_TALLY;
      unrolled<4>([&](int n) { quad[n] += shuffle_xor(quad[n], distance * spacing); });
    }
    return quad;
  }
};

// One, two or four adjacent lanes, without a branch: where a team is smaller, a lane meets itself.
struct QuadTeam {
  // Worked out on the host.
  struct Size {
    int shift, partners[2];
    float share;  // which undoes the doubling of a sum by those meetings

    explicit Size(int shift) : shift(shift), partners{shift > 0, shift & 2}, share((1 << shift) / 4.0f) {}
  };

  const Size& size;

  template <class T, class Combine>
  HCAPS_DEVICE T reduce(T value, Combine combine) const {
    unrolled<2>([&](int step) { value = combine(value, shuffle_xor(value, size.partners[step])); });
    return std::is_same_v<Combine, Add> ? value * size.share : value;
  }
};

// The same lane of `size` adjacent warps. Takes one value of shared memory for each thread of the block.
struct WarpTeam {
  int rank, size;

  HCAPS_DEVICE explicit WarpTeam(int size) : rank(threadIdx.x / kWarp % size), size(size) {}

  template <class T, class Combine>
  HCAPS_DEVICE T reduce(T value, Combine combine) const {
    if (size == 1) {
      return value;
    }
    T* slots = reinterpret_cast<T*>(shared_memory()) + (threadIdx.x - rank * kWarp);
    write_memory(slots + rank * kWarp, value);
    __syncthreads();
    value = read_memory(slots);
    HCAPS_UNROLL_BY(1)
    for (int member = 1; member < size; member++) {
      HCAPS_TALLY;
      value = combine(value, read_memory(slots + member * kWarp));
    }
    __syncthreads();
    return value;
  }
};

// How many of `count` things fall to a member, if the team deals them out.
template <class Team>
HCAPS_DEVICE int dealt(const Team& team, int count) {
  return unsigned(count - team.rank + team.size - 1) / team.size;
}

// Adds up each of four numbers over four adjacent lanes, trading halves, so that lane t gets sum t.
template <class T>
HCAPS_DEVICE T add_across_quad(T a, T b, T c, T d) {
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  const T low = (odd ? b : a) + shuffle_xor(odd ? a : b, 1);
  const T high = (odd ? d : c) + shuffle_xor(odd ? c : d, 1);
  return (upper ? high : low) + shuffle_xor(upper ? low : high, 2);
}

// Gives each of four adjacent lanes the numbers of all four.
template <class T>
HCAPS_DEVICE Quad<T> share_across_quad(T value) {
  Quad<T> quad;
  unrolled<4>([&](int t) { quad[t] = shuffle_xor(value, threadIdx.x % 4 ^ t); });
  return quad;
}

}  // namespace hcaps::cuda
