// The dense form's products for samples that would not fill a tile. A "block" of inputs lies in the lanes
// instead, so the work is in proportion to the samples. The price is that each matrix is transposed on its
// way in, which costs as much as a few samples do.
#pragma once

#include "platform/cpu/lookahead.h"
#include "platform/cpu/tasks.h"

namespace hcaps::cpu::HCAPS_ISA {

// How many of the first samples go in tiles. The others have their inputs in the lanes, for `share` of the
// usual cost. Taking the cheapest way leaves no large step in time from one batch size to the next.
template <class T>
Index samples_in_tiles(Index batch, Index inputs, bool may_split = true, double share = 1) {
  // Costs are in the time that a sample takes in a full tile.
  constexpr Index kNarrow = kLanes<T>, kWide = sizeof(T) == 4 ? 2 * kNarrow : kNarrow;
  const auto in_tiles = [](Index samples) {
    return samples == 0 ? 0 : samples <= kNarrow ? 1.25 * kNarrow : round_up(samples, kWide);
  };
  const auto cost = [&](Index tiled) {
    const double padding = double(round_up(inputs, kLanes<T>)) / inputs;
    return in_tiles(tiled) + share * padding * (kLanes<T> / 2 + 1.25 * (batch - tiled));
  };
  const Index step = batch < kWide ? kNarrow : kWide, whole = may_split ? batch / step * step : 0;
  const Index tiled = cost(0) < cost(whole) ? 0 : whole;
  // After whole tiles, a gain of a few percent would not repay the second walk over the weights.
  const double margin = tiled >= kWide ? 1.1 : 1;
  return margin * cost(tiled) < in_tiles(batch) ? tiled : batch;
}

// A "row" is one sample's vector, or one row of its matrix pose, with a vector of inputs for each number.
template <class T>
class InputLanes {
  using V = Vector<T>;

 public:
  const Index inputs, outputs, in_dim, out_dim;
  const Pieces chunks;  // of blocks, each with its own partial sums over inputs
  const Pieces slices;  // of a matrix's rows, since a block of large matrices would not fit the L1 cache

  template <class Problem>
  explicit InputLanes(const Problem& problem)
      : inputs(problem.inputs),
        outputs(problem.outputs),
        in_dim(problem.in_dim),
        out_dim(problem.out_dim),
        chunks{blocks(), clamp(ceil_div(blocks(), 16), blocks() < 8 ? 1 : 2, 64)},
        slices{out_dim, larger(512 / in_dim / 4, 1) * 4} {}

  Index blocks() const { return ceil_div(inputs, kLanes<T>); }
  Index matrix_size() const { return in_dim * out_dim; }
  Index slice_size() const { return in_dim * slices[0].size(); }
  Index padded_out_dim() const { return round_up(out_dim, kLanes<T>); }

  // A block's part of one sample of a tensor [B, I, size].
  Window window(const Tensor& tensor, Index size, Index sample, Index block) const {
    const Index first = block * kLanes<T>;
    return {tensor, (sample * inputs + first) * size, size, smaller(kLanes<T>, inputs - first), size};
  }

  // Reads each slice of a block's matrices into `matrix`, and calls body(slice).
  template <class Body>
  HCAPS_INLINE void each_slice(V* matrix, const Tensor& weight, Index block, Index j,
                               const Body& body) const {
    for (Index first = 0; first < out_dim; first += slices.step) {
      const Range slice{first, smaller(out_dim, first + slices.step)};
      read_tile(reinterpret_cast<T*>(matrix), 1, matrices(weight, block, j, slice));
      body(slice);
    }
  }

  // votes[row][e] = sum over d of matrix[e][d] u[row][d], for each e of a slice
  void votes(V* votes, const V* matrix, Range slice, const V* u, Index rows) const {
    multiply({votes + slice.begin, 1, out_dim}, {matrix, in_dim, 1}, {u, 1, in_dim}, slice.size(), rows,
             in_dim, false);
  }

  // y[row][d] (+)= sum over e of matrix[e][d] x[row][e]. Each slice after the first adds its part.
  void pull_back(V* y, const V* matrix, Range slice, const V* x, Index rows, bool adds) const {
    multiply({y, 1, in_dim}, {matrix, 1, in_dim}, {x + slice.begin, 1, out_dim}, in_dim, rows, slice.size(),
             adds || slice.begin > 0);
  }

  // result[block][j][e][d] (+)= sum over rows of grad_votes[row][e] u[row][d], by way of a `spare` slice
  void write_weight_gradient(const Tensor& result, Index block, Index j, const V* grad_votes, const V* u,
                             Index rows, bool adds, V* spare) const {
    for (Index first = 0; first < out_dim; first += slices.step) {
      const Range slice{first, smaller(out_dim, first + slices.step)};
      const Window window = matrices(result, block, j, slice);
      if (adds) {
        read_tile(reinterpret_cast<T*>(spare), 1, window);
      }
      multiply({spare, in_dim, 1}, {grad_votes + first, 1, out_dim}, {u, in_dim, 1}, slice.size(), in_dim,
               rows, adds);
      write_tile(window, reinterpret_cast<T*>(spare), 1);
    }
  }

  // sums[e] += the sum over the block of factor * vote[e], with e padded
  HCAPS_INLINE void transform(T* sums, V factor, const V* vote) const {
    const auto add = [&](Index first, Index count) HCAPS_LAMBDA {
      V square[kLanes<T>];
      HCAPS_UNROLL
      for (int n = 0; n < kLanes<T>; n++) {
        square[n] = n < count ? factor * vote[first + n] : V{};
      }
      *vectors(sums + first) += sum_each(square);
    };
    const Index dim = out_dim;
    Index first = 0;
    for (; first + kLanes<T> <= dim; first += kLanes<T>) {
      add(first, kLanes<T>);
    }
    if (first < dim) {
      add(first, dim - first);
    }
  }

  // The sum of left[n] * right[n], where `right` has numbers or vectors.
  template <class Right>
  HCAPS_INLINE static V dot(const V* left, const Right* right, Index count) {
    V sums[4] = {};
    for (; count >= 4; count -= 4, left += 4, right += 4) {
      HCAPS_UNROLL
      for (int n = 0; n < 4; n++) {
        sums[n] += left[n] * right[n];
      }
    }
    for (int n = 0; n < 3 && n < count; n++) {
      sums[0] += left[n] * right[n];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

 private:
  template <class Element>
  struct Strided {
    Element* data;
    Index row_stride, column_stride;
  };

  // With a lead to those that are two steps on in a walk over the outputs, and then the blocks.
  Window matrices(const Tensor& weight, Index block, Index j, Range slice) const {
    Window window = this->window(weight, outputs * matrix_size(), 0, block);
    window.offset += j * matrix_size() + slice.begin * in_dim;
    window.columns = slice.size() * in_dim;
    const Index steps = matrix_size() < 512 ? 2 : 1;
    window.lead = steps * matrix_size() + (j + steps) / outputs * (kLanes<T> - 1) * window.pitch;
    return window;
  }

  // result (+)= left right, in each lane
  HCAPS_NOINLINE static void multiply(const Strided<V> result, const Strided<const V> left,
                                      const Strided<const V> right, int rows, int columns, int steps,
                                      bool adds) {
    in_blocks<(kVectorBytes == 64 ? 4 : 3)>(columns, [&](auto width, int column) HCAPS_LAMBDA {
      constexpr int kWidth = decltype(width)::value;
      in_blocks<(kWidth == 1 ? 8 : 4)>(rows, [&](auto height, int row) HCAPS_LAMBDA {
        V sums[height][kWidth] = {};
        const V *lefts = left.data + row * left.row_stride,
                *rights = right.data + column * right.column_stride;
        _Pragma("GCC unroll 1") for (int step = 0; step < steps; step++) {
          each(sums, [&](V& sum, int m, int n) HCAPS_LAMBDA {
            sum += lefts[m * left.row_stride] * rights[n * right.column_stride];
          });
          lefts = as_base(lefts + left.column_stride);
          rights = as_base(rights + right.row_stride);
        }
        V* corner = as_base(result.data + row * result.row_stride + column * result.column_stride);
        const auto at = [&](int m, int n) HCAPS_LAMBDA -> V& {
          return corner[m * result.row_stride + n * result.column_stride];
        };
        if (adds) {
          each(sums, [&](V& sum, int m, int n) HCAPS_LAMBDA { sum += at(m, n); });
        }
        each(sums, [&](V sum, int m, int n) HCAPS_LAMBDA { at(m, n) = sum; });
      });
    });
  }
};

}  // namespace hcaps::cpu::HCAPS_ISA
