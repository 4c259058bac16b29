// The register-blocked products of the dense form. Samples lie in the vector lanes and weights are broadcast,
// so nothing is summed across lanes. A "row" is the `Width` vectors that hold one number of a tile's samples.
#pragma once

#include "platform/cpu/lookahead.h"

namespace hcaps::cpu::HCAPS_ISA {

// The weight's gradient has this many values of d in a vector. D is usually 8, so where there are 16 lanes,
// each d has two neighbouring samples.
template <class T>
constexpr int kGradientLanes = smaller(kLanes<T>, 8);

// FixedIn and FixedOut are D and E, for loops that unroll in full, or 0 for any size.
template <class T, int Width, int FixedIn, int FixedOut>
class DenseProducts {
  using V = Vector<T>;
  static constexpr int kTile = Width * kLanes<T>, kSide = kGradientLanes<T>;
  // The samples that share a d in the weight's gradient, as one number.
  static constexpr bool kInPairs = kSide < kLanes<T>;
  using Unit = std::conditional_t<kInPairs, std::uint64_t, T>;
  // Eight floats: pairs of samples fill two vectors, so that each broadcast feeds two multiply-adds.
  static constexpr bool kInSplitPairs = sizeof(T) == 4 && kLanes<T> == 8;

 public:
  DenseProducts(int in_dim, int out_dim) : in_dim_(in_dim), out_dim_(out_dim) {}

  int in_dim() const { return FixedIn ? FixedIn : in_dim_; }
  int out_dim() const { return FixedOut ? FixedOut : out_dim_; }
  int matrix_size() const { return in_dim() * out_dim(); }
  int padded_in_dim() const { return round_up(in_dim(), kSide); }

  // The products fetch the matrix that lies `lead` numbers after theirs.

  // take(vote, e, part) for each vote[e] = sum over d of W[e, d] u[d]. Before that and among the
  // multiply-adds, prepare(e, part) is called for the same places.
  template <class Take, class Prepare>
  HCAPS_INLINE void votes(const T* matrix, Index lead, const V* u, const Take& take,
                          const Prepare& prepare) const {
    in_blocks<kRows>(out_dim(), [&](auto rows, int first) HCAPS_LAMBDA {
      V block[rows][Width] = {};
      const auto prepare_row = [&](int row) HCAPS_LAMBDA {
        for (int part = 0; row < rows && part < Width; part++) {
          prepare(first + row, part);
        }
      };
      const T* weights = matrix + first * in_dim();
      multiply_add(block, weights, in_dim(), 1, u, in_dim(), weights + lead, prepare_row);
      for (int row = in_dim(); row < rows; row++) {
        prepare_row(row);
      }
      each(block, [&](V value, int row, int part) HCAPS_LAMBDA { take(value, first + row, part); });
    });
  }

  // take(y, d, part) for each y[d] = sum over e of W[e, d] x[e]
  template <class Take>
  HCAPS_INLINE void pull_back(const T* matrix, Index lead, const V* x, const Take& take) const {
    in_blocks<kRows>(in_dim(), [&](auto rows, int first) HCAPS_LAMBDA {
      V block[rows][Width] = {};
      multiply_add(block, matrix + first, 1, in_dim(), x, out_dim(), matrix + lead + first * out_dim(),
                   [](int) {});
      each(block, [&](V value, int row, int part) HCAPS_LAMBDA { take(value, first + row, part); });
    });
  }

  // sums[e] += scale * sum over `count` inputs and d of W[i, e, d] u[i, d], with matrices `pitch` apart
  HCAPS_INLINE void transform(V* sums, T scale, const T* matrices, Index pitch, Index lead, const V* u,
                              int count, Lookahead& ahead) const {
    in_blocks<kRows>(out_dim(), [&](auto rows, int first) HCAPS_LAMBDA {
      V block[rows][Width] = {};
      for (int i = 0; i < count; i++) {
        if (first == 0) {
          ahead.step();
        }
        const T* weights = matrices + i * pitch + first * in_dim();
        multiply_add(block, weights, in_dim(), 1, u + i * in_dim() * Width, in_dim(), weights + lead,
                     [](int) {});
      }
      each(block, [&](V value, int row, int part)
                      HCAPS_LAMBDA { sums[(first + row) * Width + part] += scale * value; });
    });
  }

  // scaled[n] = factor * rows[n], for `count` rows
  HCAPS_INLINE static void scale_rows(V* scaled, const V* factor, const V* rows, int count) {
    V factors[1][Width];
    each(factors, [&](V& value, int, int part) HCAPS_LAMBDA { value = factor[part]; });
    for (int n = 0; n < count * Width; n += Width) {
      each(factors, [&](V value, int, int part) HCAPS_LAMBDA { scaled[n + part] = value * rows[n + part]; });
    }
  }

  // result[e] (+)= sum over terms of factor(term, part) capsule(term)[e]
  template <bool Adds = false, class Factor, class Capsule>
  HCAPS_INLINE void combine(V* result, int terms, const Factor& factor, const Capsule& capsule) const {
    in_blocks<kRows>(out_dim(), [&](auto rows, int first) HCAPS_LAMBDA {
      V block[rows][Width] = {}, factors[1][Width];
      for (int term = 0; term < terms; term++) {
        const V* values = as_base(capsule(term) + first * Width);
        each(factors, [&](V& value, int, int part) HCAPS_LAMBDA { value = factor(term, part); });
        each(block, [&](V& value, int row, int part)
                        HCAPS_LAMBDA { value += factors[0][part] * values[row * Width + part]; });
      }
      V* targets = as_base(result + first * Width);
      each(block, [&](V value, int row, int part) HCAPS_LAMBDA {
        V& target = targets[row * Width + part];
        target = Adds ? target + value : value;
      });
    });
  }

  // Lays one input's rows out for weight_gradient, with d in the lanes: padded_in_dim() * Width vectors.
  HCAPS_INLINE void turn(V* turned, const V* u) const {
    for (int first = 0; first < in_dim(); first += kSide) {
      for (int part = 0; part < Width; part++) {
        if constexpr (kInSplitPairs) {
          turn_split_pairs(turned, u + first * Width + part, in_dim() - first);
          turned += kSide;
          continue;
        }
        Vector<Unit> square[kSide];
        HCAPS_UNROLL
        for (int d = 0; d < kSide; d++) {
          square[d] = (Vector<Unit>)(first + d < in_dim() ? u[(first + d) * Width + part] : V{});
        }
        transpose(square);
        HCAPS_UNROLL
        for (int n = 0; n < kSide; n++) {
          *turned++ = (V)square[n];
        }
      }
    }
  }

  // grad_matrix[e, d] (+)= sum over the tile of grad_vote[e] u[d], with d padded
  HCAPS_INLINE void weight_gradient(T* grad_matrix, Index lead, const V* grad_vote, const V* turned,
                                    bool adds) const {
    const int pitch = padded_in_dim();
    grad_matrix = as_base(grad_matrix);
    const auto put = [&](T* target, auto value) HCAPS_LAMBDA {
      store_vector(target, adds ? value + load_vector<decltype(value)>(target) : value);
    };
    for (int d = 0; d < pitch; d += kSide, turned += kSide * Width) {
      if constexpr (kInSplitPairs) {
        sum_split_pairs(grad_vote, turned, [&](V value, int e) HCAPS_LAMBDA {
          prefetch(grad_matrix + lead + d * out_dim() + e * kSide);
          put(grad_matrix + e * pitch + d, value);
        });
        continue;
      }
      in_blocks<(kInPairs && FixedOut ? 16 : 8)>(out_dim(), [&](auto rows, int first) HCAPS_LAMBDA {
        V block[rows][1] = {};
        const char* units = reinterpret_cast<const char*>(grad_vote + first * Width);
        in_steps<4>(kSide * Width, [&](int n, int) HCAPS_LAMBDA {
          each(block, [&](V& value, int row, int) HCAPS_LAMBDA {
            value += (V)splat(load_vector<Unit>(units + row * kTile * sizeof(T))) * turned[n];
          });
          units += sizeof(Unit);
        });
        const T* later = as_base(grad_matrix + lead + d * out_dim() + first * kSide);
        each(block, [&](V value, int row, int) HCAPS_LAMBDA {
          T* target = grad_matrix + (first + row) * pitch + d;
          if (row * kSide * sizeof(T) % 64 == 0) {
            prefetch(later + row * kSide);
          }
          if constexpr (!kInPairs) {
            put(target, value);
          } else if (row % 2 == 0) {
            const V both = sum_neighbours(value, block[(row + 1) % rows][0],
                                          std::make_integer_sequence<int, kLanes<T>>{});
            if constexpr (FixedIn == kSide && rows > 1) {
              put(target, both);
            } else {
              for (int half = 0; half < smaller(rows, 2); half++) {
                put(target + half * pitch,
                    load_vector<NarrowVector<T>>(reinterpret_cast<const T*>(&both) + half * kSide));
              }
            }
          }
        });
      });
    }
  }

 private:
  // Eight sums in flight keep two multiply-add units busy; AVX-512 has the registers for sixteen.
  static constexpr int kRows = kVectorBytes == 64 ? 8 : 8 / Width;

  // Two vectors for each pair of samples. The first holds d = 0, 1, 4, 5 and the second 2, 3, 6, 7, which is
  // the order that sum_near undoes. `u` has `count` more rows.
  HCAPS_INLINE static void turn_split_pairs(V* turned, const V* u, int count) {
    for (int half = 0; half < 2; half++) {
      Vector<std::uint64_t> square[4];
      HCAPS_UNROLL
      for (int n = 0; n < 4; n++) {
        const int d = n / 2 * 4 + n % 2 + 2 * half;
        square[n] = (Vector<std::uint64_t>)(d < count ? u[d * Width] : V{});
      }
      transpose(square);
      HCAPS_UNROLL
      for (int pair = 0; pair < 4; pair++) {
        turned[2 * pair + half] = (V)square[pair];
      }
    }
  }

  // take(sums, e) for each sums[d] = sum over the tile of grad_vote[e] u[d], for eight values of d
  template <class Take>
  HCAPS_INLINE void sum_split_pairs(const V* grad_vote, const V* turned, const Take& take) const {
    in_blocks<4>(out_dim(), [&](auto rows, int first) HCAPS_LAMBDA {
      V block[rows][2] = {};
      const T* pairs = reinterpret_cast<const T*>(grad_vote + first * Width);
      const V* inputs = as_base(turned);
      in_steps<4>(kTile / 2, [&](int pair, int) HCAPS_LAMBDA {
        each(block, [&](V& value, int row, int half) HCAPS_LAMBDA {
          value += (V)splat(load_vector<std::uint64_t>(pairs + row * kTile)) * inputs[2 * pair + half];
        });
        pairs += 2;
      });
      each(block, [&](V value, int row, int half) HCAPS_LAMBDA {
        if (half == 0) {
          take(sum_near(value, block[row][1], std::make_integer_sequence<int, kLanes<T>>{}), first + row);
        }
      });
    });
  }

  // block[row] += sum over steps of weights[row, step] rows[step], with a call of beside(step) in each.
  // As many numbers as it reads are fetched from `later` on.
  template <int Rows, class Beside>
  HCAPS_INLINE static void multiply_add(V (&block)[Rows][Width], const T* weights, Index row_stride,
                                        Index step_stride, const V* rows, int steps, const T* later,
                                        const Beside& beside) {
    in_steps<(kVectorBytes == 32 ? 8 : 4)>(steps, [&](int step, int unrolled) HCAPS_LAMBDA {
      if (unrolled * Rows * sizeof(T) % 64 == 0) {
        prefetch(later + step * Rows);
      }
      each(block, [&](V& value, int row, int part)
                      HCAPS_LAMBDA { value += weights[row * row_stride] * rows[part]; });
      beside(step);
      weights += step_stride;
      rows += Width;
    });
  }

  // body(step, its place among those unrolled). Narrow vectors make short steps, which are worth unrolling.
  template <int Unrolled, class Body>
  HCAPS_INLINE static void in_steps(int steps, const Body& body) {
    constexpr int kAtOnce = kVectorBytes < 64 && FixedIn ? Unrolled : 1;
    _Pragma("GCC unroll 1") for (int start = 0; start < steps; start += kAtOnce) {
      HCAPS_UNROLL
      for (int step = 0; step < kAtOnce; step++) {
        body(start + step, step);
      }
    }
  }

  int in_dim_, out_dim_;
};

// Calls body(products), with constant sizes for the usual capsules.
template <class T, int Width, class Body>
HCAPS_INLINE void with_products(int in_dim, int out_dim, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (in_dim == 8 && out_dim == 16) {
      return body(DenseProducts<T, Width, 8, 16>(in_dim, out_dim));
    }
  }
  body(DenseProducts<T, Width, 0, 0>(in_dim, out_dim));
}

// Runs Kernel<T, Width>, with the type of the arithmetic and the tile that suit the problem.
template <template <class, int> class Kernel, class... Arguments>
void run_in_tiles(Dtype precision, Index batch, const Arguments&... arguments) {
  if (precision == Dtype::kFloat64) {
    return Kernel<double, 1>::run(arguments...);
  }
  (batch <= kLanes<float> ? Kernel<float, 1>::run : Kernel<float, 2>::run)(arguments...);
}

}  // namespace hcaps::cpu::HCAPS_ISA
