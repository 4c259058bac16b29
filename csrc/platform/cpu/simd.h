// Vectors, by the compiler's vector extensions. HCAPS_ISA and HCAPS_VECTOR_BYTES come from the build.
#pragma once

#include <math.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <utility>

#include "common/elements.h"

#define HCAPS_UNROLL _Pragma("GCC unroll 16")
#define HCAPS_LAMBDA __attribute__((always_inline))
#define HCAPS_NOINLINE __attribute__((noinline))

namespace hcaps::cpu::HCAPS_ISA {

constexpr int kVectorBytes = HCAPS_VECTOR_BYTES;

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// Half of an AVX-512 vector, since D is usually 8.
template <class T>
using NarrowVector = Vector<T, (kVectorBytes > 32 ? 32 : kVectorBytes)>;

template <class V, class T>
HCAPS_INLINE V load_vector(const T* source) {
  V value;
  memcpy(&value, source, sizeof value);
  return value;
}

template <class V, class T>
HCAPS_INLINE void store_vector(T* target, V value) {
  memcpy(target, &value, sizeof value);
}

// The first `count` lanes, at most all of them. The others read as zeros, and their memory is not touched.
template <class T>
HCAPS_INLINE Vector<T> load_first(const T* source, int count) {
#if defined(__AVX512F__) && HCAPS_VECTOR_BYTES == 64
  return (Vector<T>)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, source);
#elif defined(__AVX2__) && HCAPS_VECTOR_BYTES == 32
  if (__builtin_constant_p(count) && count == kLanes<T>) {
    return load_vector<Vector<T>>(source);
  }
  const auto is_read = Vector<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4);
  return (Vector<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(source), (__m256i)is_read);
#else
  if (count == kLanes<T>) {
    return load_vector<Vector<T>>(source);
  }
  Vector<T> value{};
  for (int lane = 0; lane < count; lane++) {
    value[lane] = source[lane];
  }
  return value;
#endif
}

template <class T>
HCAPS_NOINLINE void store_some(T* target, Vector<T> value, int count) {
  const T* lanes = reinterpret_cast<const T*>(&value);
  HCAPS_UNROLL
  for (int piece = kLanes<T> / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      memcpy(target, lanes, piece * sizeof(T));
      target += piece;
      lanes += piece;
    }
  }
}

template <class T>
HCAPS_INLINE void store_first(T* target, Vector<T> value, int count) {
#if defined(__AVX512F__) && HCAPS_VECTOR_BYTES == 64
  _mm512_mask_storeu_epi32(target, (1u << count * sizeof(T) / 4) - 1, (__m512i)value);
#else
  // AVX2 has a masked store, which is very slow on AMD's processors.
  count == kLanes<T> ? store_vector(target, value) : store_some(target, value, count);
#endif
}

template <class T>
HCAPS_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class T>
HCAPS_INLINE Vector<T> lane_numbers() {
  static constexpr T kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_vector<Vector<T>>(kNumbers);
}

template <class T>
HCAPS_INLINE Vector<T>* vectors(T* aligned) {
  return reinterpret_cast<Vector<T>*>(aligned);
}

template <class T>
HCAPS_INLINE const Vector<T>* vectors(const T* aligned) {
  return reinterpret_cast<const Vector<T>*>(aligned);
}

template <class T>
HCAPS_INLINE T max_lanes(Vector<T> value) {
  T top = value[0];
  for (int lane = 1; lane < kLanes<T>; lane++) {
    top = value[lane] > top ? value[lane] : top;
  }
  return top;
}

// exp(x) for x <= 0, to about one unit in the last place. Results below 1e-30 become zero, which keeps slow
// subnormal numbers out of the products that follow. A NaN stays one.
HCAPS_INLINE Vector<float> exp_nonpositive(Vector<float> x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vector<float> shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vector<float> rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
  Vector<float> series = splat(1.f / 5040);
  HCAPS_UNROLL
  for (const float factor : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * rest + factor;
  }
  const auto scale = (Vector<float>)(((Vector<std::uint32_t>)shifted + 127) << 23);
  return x < -69.f ? Vector<float>{} : series * scale;
}

HCAPS_INLINE Vector<double> exp_nonpositive(Vector<double> x) {
  for (int lane = 0; lane < kLanes<double>; lane++) {
    x[lane] = exp(x[lane]);
  }
  return x;
}

// The lanes of `low` and then of `high` at the given places.
template <int... Place, class V>
HCAPS_INLINE V pick_lanes(V low, V high) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, Place...);
#else
  return __builtin_shuffle(low, high, decltype(low < high){Place...});
#endif
}

// Swaps the odd runs of `Run` lanes in `low` with the even runs in `high`: one stage of a transposition.
template <int Run, class V, int... Lane>
HCAPS_INLINE void swap_runs(V& low, V& high, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
  const V even = pick_lanes<(Lane & Run ? Lane - Run + kCount : Lane)...>(low, high);
  high = pick_lanes<(Lane & Run ? Lane + kCount : Lane + Run)...>(low, high);
  low = even;
}

// The sums of neighbouring lanes: those of `low`, then those of `high`.
template <class V, int... Lane>
HCAPS_INLINE V sum_neighbours(V low, V high, std::integer_sequence<int, Lane...>) {
  return pick_lanes<2 * Lane...>(low, high) + pick_lanes<2 * Lane + 1 ...>(low, high);
}

// The sum of all lanes, in every lane.
template <class T, int Run = kLanes<T> / 2>
HCAPS_INLINE Vector<T> spread_sum(Vector<T> value) {
  Vector<T> other = value;
  swap_runs<Run>(value, other, std::make_integer_sequence<int, kLanes<T>>{});
  if constexpr (Run > 1) {
    return spread_sum<T, Run / 2>(value + other);
  }
  return value + other;
}

// Within each run of four lanes: the sums of neighbours in `low`, then in `high`. Shuffles that stay inside
// such runs take no turn from the multiply-adds.
template <class V, int... Lane>
HCAPS_INLINE V sum_near(V low, V high, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
  return pick_lanes<(Lane / 4 * 4 + Lane % 2 * 2 + (Lane & 2 ? kCount : 0))...>(low, high) +
         pick_lanes<(Lane / 4 * 4 + Lane % 2 * 2 + (Lane & 2 ? kCount : 0) + 1)...>(low, high);
}

// Each run of four lanes gets the sum of that run in each of the four vectors.
template <class V>
HCAPS_INLINE V sum_fours(V a, V b, V c, V d) {
  constexpr std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])> kEach;
  return sum_near(sum_near(a, b, kEach), sum_near(c, d, kEach), kEach);
}

// Lane n of the result is the sum of the lanes of rows[n]. Overwrites the rows.
template <class V, int Count, int Run = Count / 2, int Side = 1>
HCAPS_INLINE V sum_each(V (&rows)[Count]) {
  if constexpr (Side == 1 && sizeof(rows[0][0]) == 4) {
    HCAPS_UNROLL
    for (int n = 0; n < Count; n += 4) {
      rows[n] = sum_fours(rows[n], rows[n + 1], rows[n + 2], rows[n + 3]);
    }
    return sum_each<V, Count, Run, 4>(rows);
  } else if constexpr (Run >= Side) {
    HCAPS_UNROLL
    for (int n = 0; n < Run; n += Side) {
      swap_runs<Run>(rows[n], rows[n + Run], std::make_integer_sequence<int, Count>{});
      rows[n] += rows[n + Run];
    }
    return sum_each<V, Count, Run / 2, Side>(rows);
  } else {
    return rows[0];
  }
}

// Within each run of four lanes: the first two of `low` and `high` in turns, and then the last two.
template <class V, int... Lane>
HCAPS_INLINE void interleave(V& low, V& high, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
  const V first = pick_lanes<(Lane / 4 * 4 + Lane % 4 / 2 + Lane % 2 * kCount)...>(low, high);
  high = pick_lanes<(Lane / 4 * 4 + Lane % 4 / 2 + Lane % 2 * kCount + 2)...>(low, high);
  low = first;
}

template <class V, int Count, int Run = Count / 2>
HCAPS_INLINE void transpose(V (&rows)[Count]) {
  constexpr std::make_integer_sequence<int, Count> kEach;
  // For runs of four floats, interleaving is one instruction where swapping single lanes is several.
  constexpr bool kInterleaves = sizeof(rows[0][0]) == 4 && Run <= 2;
  HCAPS_UNROLL
  for (int n = 0; n < Count; n++) {
    if (n & Run) {
      continue;
    }
    if constexpr (kInterleaves) {
      interleave(rows[n], rows[n + Run], kEach);
    } else {
      swap_runs<Run>(rows[n], rows[n + Run], kEach);
    }
  }
  if constexpr (Run > 1) {
    transpose<V, Count, Run / 2>(rows);
  }
}

// Into the L2 cache.
HCAPS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Hides how a pointer was found. Else the compiler may keep a register, or a spill, for each row that it
// serves.
template <class T>
HCAPS_INLINE T* as_base(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// body(value, row, part) for each value of a block that is to stay in registers.
template <class Value, int Rows, int Parts, class Body>
HCAPS_INLINE void each(Value (&block)[Rows][Parts], const Body& body) {
  HCAPS_UNROLL
  for (int row = 0; row < Rows; row++) {
    HCAPS_UNROLL
    for (int part = 0; part < Parts; part++) {
      body(block[row][part], row, part);
    }
  }
}

// Covers [start, count) with blocks of Size, then of its halves: body(constant size, first index).
template <int Size, class Body>
HCAPS_INLINE void in_blocks(int count, const Body& body, int start = 0) {
  for (; start + Size <= count; start += Size) {
    body(std::integral_constant<int, Size>{}, start);
  }
  if constexpr (Size > 1) {
    in_blocks<(Size + 1) / 2>(count, body, start);
  }
}

}  // namespace hcaps::cpu::HCAPS_ISA
