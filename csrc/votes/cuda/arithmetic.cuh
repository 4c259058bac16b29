// A warp's two small matrix products in each arithmetic, from operands in shared memory. A lane is (g, t),
// with g = lane / 4 and t = lane % 4.
//
// Each takes pointers to the lane's own part of its operands, whose place `own_u`, `own_weight` and
// `own_right` give.
//
// `votes`: 32 samples of u, times 16 rows of weights, over 8 of d. A lane gets samples 4g .. 4g + 3, and
// e = 2t, 2t + 1, 2t + 8, 2t + 9.
//
// `add`: a 16 x 16 matrix, of which a lane holds rows 2g, 2g + 1 and columns 4t .. 4t + 3, times a 16 x 8
// one. After `finish`, a lane has columns 2t, 2t + 1 of its two rows.
#pragma once

#include "platform/cuda/teams.cuh"
#include "votes/cuda/plan.h"
#include "votes/cuda/shape.h"

namespace hcaps::cuda {

struct Lane {
  int index, g, t;

  HCAPS_DEVICE Lane() : index(threadIdx.x % kWarp), g(index / 4), t(index % 4) {}
};

// Where the operands lie. The gaps and the swizzle keep both the copies and the reads free of bank conflicts.
template <class Element>
struct Staged {
  static constexpr int kChunk = 16 / sizeof(Element), kRowChunks = kStep / kChunk;

  // For `votes`. The u of a group of inputs lie side by side.
  template <int Inputs>
  HCAPS_INLINE static constexpr int sample(int b) {
    return b * Inputs * kStep + b / 4 * kChunk;
  }
  HCAPS_INLINE static constexpr int weight(int e, int d) {
    return e * kStep + (kRowChunks > 1 ? d ^ (e & 4) : d);
  }

  // For `add`.
  HCAPS_INLINE static constexpr int right(int row) {
    return row * kStep + row / 4 * (kRowChunks > 1 ? 8 : 16);
  }
  static constexpr int kRightSize = right(15) + kStep;
};

// Ordinary multiply-adds: float64, and float32 on GPUs with no or slow tf32.
template <class T>
struct Plain {
  using Real = T;
  using Element = T;
  using At = Staged<T>;
  static constexpr int kCapability = 75, kGradientInputs = 2;
  static constexpr bool kRoundsInPlace = false, kScalesInputs = false;

  template <int Inputs>
  HCAPS_DEVICE static int own_u(const Lane& lane) {
    return At::template sample<Inputs>(4 * lane.g);
  }
  HCAPS_DEVICE static int own_weight(const Lane& lane) { return At::weight(2 * lane.t, 0); }
  HCAPS_DEVICE static int own_right(const Lane& lane) { return At::right(4 * lane.t); }

  template <int Inputs>
  HCAPS_DEVICE static void votes(T (&result)[4][4], const T* u, const T* weight) {
    const int second_half = Lane().t < 2 ? 4 : -4;
    unrolled<2>([&](int half) {
      Quad<T> rows[4];
      unrolled<4>([&](int k) {
        rows[k] = load_packet<4>(weight + half * second_half + (k % 2 + k / 2 * 8) * kStep);
      });
      unrolled<4>([&](int b) {
        const Quad<T> sample = load_packet<4>(u + At::template sample<Inputs>(b) + 4 * half);
        unrolled<16>([&](int n) {
          // Starting from zero leaves the compiler one way to fuse these, so all kernels get the same bits.
          const T sum = half == 0 && n < 4 ? 0 : result[b][n % 4];
          result[b][n % 4] = sum + sample[n / 4] * rows[n % 4][n / 4];
        });
      });
    });
  }

  // A lane sums over its own columns, and lanes meet only at the end.
  struct Sums {
    T values[2][kStep];
  };

  HCAPS_DEVICE static void add(Sums& sums, const T (&left)[2][4], const T* right) {
    unrolled<8>([&](int n) {
      const int k = n / 2, first = n % 2 * 4;
      const Quad<T> row = load_packet<4>(right + k * kStep + first);
      unrolled<8>([&](int m) { sums.values[m / 4][first + m % 4] += left[m / 4][k] * row[m % 4]; });
    });
  }

  HCAPS_DEVICE static Quad<T> finish(const Sums& sums) {
    Quad<T> result;
    unrolled<4>([&](int n) {
      const T* values = sums.values[n / 2] + n % 2;
      result[n] = add_across_quad(values[0], values[2], values[4], values[6]);
    });
    return result;
  }
};

struct TensorCores {
  using Real = float;
  static constexpr int kCapability = 80, kGradientInputs = 4;
  static constexpr bool kRoundsInPlace = false, kScalesInputs = false;

  struct Sums {
    float values[4];
  };

  HCAPS_DEVICE static Quad<float> finish(const Sums& sums) {
    return {{sums.values[0], sums.values[1], sums.values[2], sums.values[3]}};
  }

  // Fills or adds to the votes by product(c, m, h), for the lane's samples 2m, 2m + 1 and half h of the
  // slice.
  template <bool Adds = false, class Product>
  HCAPS_DEVICE static void each_quarter(float (&result)[4][4], Product product) {
    unrolled<4>([&](int quarter) {
      const int m = quarter / 2, h = quarter % 2;
      float c[4];
      unrolled<4>([&](int n) { c[n] = Adds ? result[2 * m + n / 2][2 * h + n % 2] : 0; });
      product(c, m, h);
      unrolled<4>([&](int n) { result[2 * m + n / 2][2 * h + n % 2] = c[n]; });
    });
  }
};

// The mma cuts off a tf32 operand's low bits. This factor adds half of the last place, on average, which
// makes that a rounding in one instruction. It keeps NaN, and whatever tf32 holds exactly.
constexpr float kTf32Rounding = 1 + 0x1.7p-12f;

// With `Exact`, each operand is a rounded head plus a tail, and three products give float32's accuracy.
template <bool Exact>
struct Tf32 : TensorCores {
  using Element = float;
  using At = Staged<float>;
  static constexpr bool kRoundsInPlace = !Exact, kScalesInputs = !Exact;

  template <int Inputs>
  HCAPS_DEVICE static int own_u(const Lane& lane) {
    return At::sample<Inputs>(lane.index % 8 * 4 + lane.index / 8 % 2) + lane.index / 16 * 4;
  }
  HCAPS_DEVICE static int own_weight(const Lane& lane) {
    return At::weight(lane.index % 8 + lane.index / 16 * 8, lane.index / 8 % 2 * 4);
  }
  HCAPS_DEVICE static int own_right(const Lane& lane) { return At::right(4 * lane.t) + lane.g; }

  HCAPS_DEVICE static float rounded(float value) { return value * kTf32Rounding; }

  HCAPS_DEVICE static void round_in_place(float* four) {
    Quad<float> quad = load_packet<4>(four);
    unrolled<4>([&](int n) { quad[n] = rounded(quad[n]); });
    store_packet(four, quad);
  }

  template <int Count>
  struct Operand {
    Word head[Count], tail[Count];

    HCAPS_DEVICE void set(int index, float value, bool is_rounded = false) {
      if (Exact) {
        // This can lose a NaN, which the tail then keeps.
        head[index] = (bit_cast<Word>(value) + 0x1000) & 0xffffe000;
        tail[index] = bit_cast<Word>(value - bit_cast<float>(head[index]));
      } else {
        head[index] = bit_cast<Word>(is_rounded ? value : rounded(value));
      }
    }
  };

  HCAPS_DEVICE static void multiply_add(float (&c)[4], const Operand<4>& a, const Operand<2>& b) {
    if (Exact) {
      mma_tf32(c, a.tail, b.head);
      mma_tf32(c, a.head, b.tail);
    }
    mma_tf32(c, a.head, b.head);
  }

  // change(a number of u, which of the lane's samples it belongs to) gives the operand.
  template <int Inputs, class Change>
  HCAPS_DEVICE static void load_operands(Operand<4> (&a)[2], Operand<2> (&b)[2], const float* u,
                                         const float* weight, Change change) {
    Word words[4];
    load_matrices(words, weight);
    unrolled<4>([&](int n) { b[n / 2].set(n % 2, bit_cast<float>(words[n])); });
    unrolled<2>([&](int m) {
      load_matrices(words, u + At::sample<Inputs>(2 * m));
      unrolled<4>(
          [&](int n) { a[m].set(n, change(bit_cast<float>(words[n]), 2 * m + n % 2), kRoundsInPlace); });
    });
  }

  template <int Inputs>
  HCAPS_DEVICE static void votes(float (&result)[4][4], const float* u, const float* weight) {
    Operand<4> a[2];
    Operand<2> b[2];
    load_operands<Inputs>(a, b, u, weight, [](float value, int) { return value; });
    each_quarter(result, [&](float (&c)[4], int m, int h) { multiply_add(c, a[m], b[h]); });
  }

  // sums += each sample's factor times its votes. The factors scale u, which has half as many numbers.
  template <int Inputs>
  HCAPS_DEVICE static void add_scaled_votes(float (&sums)[4][4], const Quad<float>& factors, const float* u,
                                            const float* weight) {
    Operand<4> a[2];
    Operand<2> b[2];
    load_operands<Inputs>(a, b, u, weight, [&](float value, int sample) { return factors[sample] * value; });
    each_quarter<true>(sums, [&](float (&c)[4], int m, int h) { multiply_add(c, a[m], b[h]); });
  }

  // The mma cuts the left operand off. A second factor on the right one makes up for that, on average.
  template <class Right>
  HCAPS_DEVICE static void add(Sums& sums, const float (&left)[2][4], const Right* right) {
    constexpr float kFactor = Exact ? 1 : kTf32Rounding * kTf32Rounding;
    float product[4] = {};
    unrolled<2>([&](int half) {
      Operand<4> a;
      Operand<2> b;
      unrolled<4>([&](int n) { a.set(n, left[n % 2][2 * half + n / 2], true); });
      unrolled<2>(
          [&](int n) { b.set(n, kFactor * float(read_memory(right + (2 * half + n) * kStep)), true); });
      multiply_add(Exact ? product : sums.values, a, b);
    });
    if (Exact) {  // tensor cores truncate their sums, so that a long chain would drift
      unrolled<4>([&](int n) { sums.values[n] += product[n]; });
    }
  }
};

template <class Element_>
struct Half : TensorCores {
  using Element = Element_;
  using At = Staged<Element>;
  static constexpr bool kAddsInTf32 =
      std::is_same_v<Element, Float16>;  // as many digits, and a range that holds any gradient

  template <int Inputs>
  HCAPS_DEVICE static int own_u(const Lane& lane) {
    return At::template sample<Inputs>(lane.index % 8 * 4 + lane.index / 8);
  }
  HCAPS_DEVICE static int own_weight(const Lane& lane) { return At::weight(lane.index % 16, 0); }
  HCAPS_DEVICE static int own_right(const Lane& lane) {
    return kAddsInTf32 ? At::right(4 * lane.t) + lane.g
                       : At::right(lane.index % 8 / 2 * 4 + lane.index / 8 % 2 * 2 + lane.index % 2);
  }

  template <int Inputs>
  HCAPS_DEVICE static void votes(float (&result)[4][4], const Element* u, const Element* weight) {
    Word a[4], b[2];
    load_matrices(b, weight);
    load_matrices(a, u);
    each_quarter(
        result, [&](float (&c)[4], int m, int h) { mma_half(Element{}, c, {a[2 * m], a[2 * m + 1]}, b[h]); });
  }

  HCAPS_DEVICE static void add(Sums& sums, const float (&left)[2][4], const Element* right) {
    if constexpr (kAddsInTf32) {
      Tf32<false>::add(sums, left, right);
    } else {
      Word a[4], b[2];
      load_transposed(b, right);
      unrolled<4>([&](int n) { a[n] = pack_bfloat16(left[n % 2][n / 2 * 2], left[n % 2][n / 2 * 2 + 1]); });
      mma_bfloat16_deep(sums.values, a, b);
    }
  }
};

template <class Body>
void with_math(Arithmetic arithmetic, Body body) {
  switch (arithmetic) {
    case Arithmetic::kFloat64:
      return body(Plain<double>{});
    case Arithmetic::kFloat32:
      return body(Plain<float>{});
    case Arithmetic::kThreeTf32:
      return body(Tf32<true>{});
    case Arithmetic::kTf32:
      return body(Tf32<false>{});
    case Arithmetic::kBFloat16:
      return body(Half<BFloat16>{});
    case Arithmetic::kFloat16:
      return body(Half<Float16>{});
  }
}

// result[a][b] = left(a) . right(b), for rows of `depth` numbers in global memory.
template <class T, int A, int B, class Left, class Right>
HCAPS_DEVICE void dot_rows(T (&result)[A][B], int depth, Left left, Right right) {
  unrolled<A * B>([&](int n) { result[n / B][n % B] = 0; });
  HCAPS_UNROLL_BY(1)
  for (int d = 0; d < depth; d += 4) {
    HCAPS_TALLY;
    Quad<T> rights[B];
    unrolled<B>([&](int b) { rights[b] = load_packet<4>(right(b) + d); });
    unrolled<A>([&](int a) {
      const Quad<T> row = load_packet<4>(left(a) + d);
      unrolled<4 * B>([&](int n) { result[a][n % B] += row[n / B] * rights[n % B][n / B]; });
    });
  }
}

}  // namespace hcaps::cuda
