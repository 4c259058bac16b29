// Both gradients, in one launch. Each warp rebuilds a few votes' gradients in registers,
//   grad_vote[b, i, j] = constant * capsules[b, j] + sum over terms of plane[b, i, j] capsules[b, j],
// and multiplies them out at once:
//   grad_u[b, i] = sum over j of W[i, j]' grad_vote      grad_weight[i, j] = sum over b of grad_vote u[b, i]'
// The two products want the samples in different lanes, so they have separate blocks.
//
// In each lap a warp takes a few inputs, 16 samples and one column, for one step of d. Laps add up to a
// "piece" of the result, and a block may take several pieces in turn. Its warps come in pairs, whose "sides"
// take neighbouring pieces and share the right-hand operand:
//   grad_u        a piece is a half tile, and laps run over columns
//   grad_weight   a piece is a column, and laps run over half tiles
// The next lap's operands are copied into shared memory during this one.
#pragma once

#include "votes/cuda/arithmetic.cuh"

namespace hcaps::cuda {

constexpr int kMostTerms = 8, kHalfTile = kTile / 2;

struct GradientRole {
  unsigned blocks;
  Divisor piece_blocks;
  int pieces, block_pieces, laps, split_laps;
  Index next_right, second_right;  // in bytes: to the next lap, and between a thread's two copies
  Tensor result;
  int height, width;  // of the result's matrices; the width is even
  Index split_size, input_size, row_size;
  bool accumulates;
};

// One lap's shared memory: [the constant's capsules | each term's capsules and plane | the right-hand
// operands].
struct GradientStage {
  // A side's 16 x 16 capsule entries, in an order that both roles read without bank conflicts.
  HCAPS_INLINE static constexpr int sample(int b) { return b / 4 * 72 + b % 2 * 32 + b / 2 % 2 * 16; }
  static constexpr int kSide = 280, kCapsules = 2 * kSide;

  int inputs, terms;
  int term_bytes, right_offset, bytes;
};

struct GradientArguments {
  DenseShape shape;
  Operands operands, other;
  GradientRole roles[2];
  GradientStage stage;
  Divisor input_blocks;
  int first_role;
  double constant;
  const void* constant_capsules;
  // The terms' capsules, then their planes.
  const void* sources[2][kMostTerms];
  bool has_terms;  // else the one term reads as zeros
};

// The number of terms is fixed at `Terms`, unless that is 0.
template <class Math, int Terms, bool OfWeight, bool OfVotes>
class Gradient {
  using T = typename Math::Real;
  using Element = typename Math::Element;
  using At = Staged<Element>;
  using Stage = GradientStage;
  using Left = T[2][4];
  static constexpr int kInputs = Math::kGradientInputs, kRightCopies = kInputs * At::kRowChunks / 4;
  static constexpr int kCapsuleWarps = 4, kSamples = OfWeight ? 4 : 2;
  // Only a fixed number of copies can be in flight in a T4's registers. It waits for those of further terms.
  static constexpr int kTermCopies = Terms > 0 ? Terms : 1;

 public:
  HCAPS_DEVICE Gradient(const GradientArguments& arguments, unsigned block)
      : arguments_(arguments),
        shape_(arguments.shape),
        role_(arguments.roles[OfWeight]),
        stage_(arguments.stage),
        warp_(warp_index()),
        constant_(T(arguments.constant)) {
    const auto [rest, piece_block] =
        role_.piece_blocks.split(block);  // neighbours share their right-hand operands
    const auto [slowest, step] = shape_.steps.split(rest);
    const auto [split, input_block] = arguments.input_blocks.split(slowest);
    split_ = split;
    first_d_ = step * kStep;
    block_input_ = input_block * stage_.inputs;
    first_input_ = block_input_ + warp_ / 2 * kInputs;
    first_lap_ = split * role_.split_laps;
    laps_ = least(role_.split_laps, role_.laps - first_lap_);
    first_piece_ = next_piece_ = piece_block * role_.block_pieces;
    end_piece_ = least(next_piece_ + role_.block_pieces, role_.pieces);

    const int side = warp_ % 2, input = warp_ / 2 * kInputs;
    own_capsules_ = kept<T>(side * Stage::kSide + (OfWeight ? Stage::sample(4 * lane_.t) + 2 * lane_.g
                                                            : Stage::sample(2 * lane_.g) + 4 * lane_.t));
    own_plane_ = kept<T>(Stage::kCapsules + input * kTile + side * kHalfTile +
                         kSamples * (OfWeight ? lane_.t : lane_.g));
    own_right_ =
        keep(stage_.right_offset + (input * At::kRightSize + Math::own_right(lane_)) * sizeof(Element));
    aim_at_right();
    aim_at_terms();
  }

  HCAPS_DEVICE void run() {
    int stage = 0;
    fetch(stage);
    HCAPS_UNROLL_BY(1)
    for (int pair = first_piece_; pair < end_piece_; pair += 2) {
      HCAPS_TALLY;
      const int piece = pair + warp_ % 2;
      const bool has_work = first_input_ < shape_.inputs && piece < role_.pieces;
      typename Math::Sums sums[kInputs] = {};
      int lap = 0;
      HCAPS_UNROLL_BY(1)
      do {
        HCAPS_TALLY;
        finish_fetch(stage);
        __syncthreads();
        if (next_lap_ == laps_) {
          HCAPS_TALLY;
          turn_to_next_pieces();
        }
        if (next_piece_ < end_piece_) {
          HCAPS_TALLY;
          fetch(stage_.bytes - stage);
        }
        if (has_work) {
          HCAPS_TALLY;
          Left grad_votes[kInputs];
          build(grad_votes, stage, piece, lap);
          unrolled<kInputs>([&](int n) {
            Math::add(sums[n], grad_votes[n], shared_at<Element>(stage + own_right_) + n * At::kRightSize);
          });
        }
        stage = stage_.bytes - stage;
      } while (++lap < laps_);
      if (has_work) {
        Quad<T> results[kInputs];
        unrolled<kInputs>([&](int n) { results[n] = Math::finish(sums[n]); });
        write(results, piece);
      }
    }
  }

 private:
  template <class Body>
  HCAPS_DEVICE void each_term(int first, Body body) const {
    if constexpr (Terms > 0) {
      HCAPS_UNROLL
      for (int term = first; term < Terms; term++) {
        body(term);
      }
    } else {
      HCAPS_UNROLL_BY(1)
      for (int term = first; term < stage_.terms; term++) {
        HCAPS_TALLY;
        body(term);
      }
    }
  }

  HCAPS_DEVICE int first_sample(int piece, int lap) const {
    return (OfWeight ? first_lap_ + lap : piece) * kHalfTile;
  }
  HCAPS_DEVICE int column(int piece, int lap) const { return OfWeight ? piece : first_lap_ + lap; }
  // Those in which row b of a piece's samples lies within the batch.
  HCAPS_DEVICE int laps_with_sample(int piece, int b) const {
    const int left = shape_.batch - first_sample(piece, 0) - b;
    return OfWeight ? (left + kHalfTile - 1) >> 4 : left > 0 ? laps_ : 0;
  }

  // A pair of warps copies its own inputs' weights or u, with the lanes running along global memory.
  HCAPS_DEVICE void aim_at_right() {
    unrolled<kRightCopies>([&](int k) {
      const unsigned copy = threadIdx.x % (2 * kWarp) + 2 * kWarp * k, index = copy / At::kRowChunks;
      const int n = OfWeight ? index % kInputs : index / kSlice,
                row = OfWeight ? index / kInputs : index % kSlice;
      const int d = copy % At::kRowChunks * At::kChunk, i = first_input_ + n;
      right_laps_[k] = keep(i >= shape_.inputs ? 0 : OfWeight ? laps_with_sample(0, row) : laps_);
      if (k == 0) {
        right_ = static_cast<const Element*>(OfWeight ? arguments_.operands.u : arguments_.operands.weight) +
                 (first_d_ + d) +
                 (OfWeight ? shape_.u_at(first_sample(0, 0) + row, i)
                           : shape_.weight_at(i, first_lap_) + row * shape_.depth);
        right_slot_ = keep(stage_.right_offset +
                           ((i - block_input_) * At::kRightSize + At::right(row) + d) * sizeof(Element));
      }
    });
  }

  // In the first warps a thread copies four numbers of each term's capsules, and in the next ones four of its
  // plane.
  HCAPS_DEVICE void aim_at_terms() {
    const unsigned index = threadIdx.x;
    if (warp_ < kCapsuleWarps) {
      HCAPS_TALLY;
      const int side = warp_ / 2, piece = next_piece_ + side, e = index % 4 * 4;
      const int b = index % 64 / 16 * 4 + index / 8 % 2 + index / 4 % 2 * 2;
      term_at_ = (shape_.capsule_at(first_sample(piece, 0) + b, column(piece, 0)) + e) * sizeof(T);
      term_laps_ = piece < role_.pieces && !OfVotes ? laps_with_sample(piece, b) : 0;
      term_slot_ = (side * Stage::kSide + Stage::sample(b) + e) * sizeof(T);
    } else {
      HCAPS_TALLY;
      const unsigned copy = index - kCapsuleWarps * kWarp;
      const int piece = next_piece_ + copy / 4 % 2, i = block_input_ + copy / 8;
      term_at_ = (shape_.plane_at(i, shape_.slices.split(column(piece, 0)).quotient) +
                  (first_sample(piece, 0) + copy % 4 * 4)) *
                 sizeof(T);
      term_laps_ = piece < role_.pieces && i < shape_.inputs ? laps_ : 0;
      term_slot_ = (Stage::kCapsules + 4 * copy) * sizeof(T);
    }
    slice_ = OfWeight ? 0 : shape_.slices.split(first_lap_).remainder;
  }

  HCAPS_DEVICE void turn_to_next_pieces() {
    right_ = moved(right_, -laps_ * role_.next_right);
    next_lap_ = 0, next_piece_ += 2;
    aim_at_terms();
  }

  HCAPS_DEVICE Element* right_target(int stage, int k) const {
    constexpr int kRows = 2 * kWarp / At::kRowChunks;  // between a thread's copies
    const int apart = OfWeight ? At::right(kRows / kInputs) : kRows / kSlice * At::kRightSize;
    return shared_at<Element>(stage + right_slot_) + k * apart;
  }
  HCAPS_DEVICE bool copies_terms() const { return 4 * (warp_ - kCapsuleWarps) < stage_.inputs; }

  HCAPS_DEVICE void finish_fetch(int stage) {
    unrolled<kRightCopies>([&](int k) { right_copies_[k].finish(right_target(stage, k)); });
    int slot = stage + term_slot_;
    constant_copy_.finish(shared_at<T>(slot), warp_ < kCapsuleWarps);
    unrolled<kTermCopies>([&](int term) {
      term_copies_[term].finish(shared_at<T>(slot) + Stage::kCapsules, copies_terms());
      slot += stage_.term_bytes;
    });
    wait_for_copies();
  }

  HCAPS_DEVICE void fetch(int stage) {
    unrolled<kRightCopies>([&](int k) {
      right_copies_[k].start(right_target(stage, k), moved(right_, k * role_.second_right),
                             next_lap_ < right_laps_[k]);
    });
    right_ = moved(right_, role_.next_right);

    const bool copies_capsules = warp_ < kCapsuleWarps, present = next_lap_++ < term_laps_;
    const auto source = [&](const void* numbers) { return moved(static_cast<const T*>(numbers), term_at_); };
    int slot = stage + term_slot_;
    constant_copy_.start(shared_at<T>(slot), source(arguments_.constant_capsules),
                         present && arguments_.constant_capsules, copies_capsules);
    const auto& sources = arguments_.sources[!copies_capsules];
    const auto start = [&](QuadCopy<T>& copy, int term) {
      T* target = shared_at<T>(slot) + Stage::kCapsules;
      copy.start(target, source(sources[term]), present && (Terms > 0 || arguments_.has_terms),
                 copies_terms());
      slot += stage_.term_bytes;
      return target;
    };
    unrolled<kTermCopies>([&](int term) { start(term_copies_[term], term); });
    each_term(kTermCopies, [&](int term) {
      QuadCopy<T> further;
      further.finish(start(further, term), copies_terms());
    });

    // All slices of a capsule share their plane.
    slice_ = OfWeight || slice_ + 1 == shape_.slices ? 0 : slice_ + 1;
    const unsigned plane_step = OfWeight ? kHalfTile : slice_ == 0 ? shape_.output_plane : 0;
    const unsigned capsules_step = OfWeight ? shape_.sample_capsules : 1;
    term_at_ += Index{copies_capsules ? capsules_step : plane_step} *
                unsigned(copies_capsules ? 16 * sizeof(T) : sizeof(T));
  }

  HCAPS_DEVICE void load_capsules(Left& values, int offset, T factor = 1) const {
    const T* capsules = shared_at<T>(offset + own_capsules_);
    unrolled<kSamples>([&](int b) {
      const auto packet = load_packet<8 / kSamples>(capsules + Stage::sample(b));
      unrolled<8 / kSamples>([&](int e) { (OfWeight ? values[e][b] : values[b][e]) = factor * packet[e]; });
    });
  }

  // result = start + plane * capsules, for input n
  HCAPS_DEVICE void add_term(Left& result, const Left& start, int term, int n, const Left& capsules) const {
    const auto factors = load_packet<kSamples>(shared_at<T>(term + own_plane_) + n * kTile);
    unrolled<8>([&](int k) {
      result[k / 4][k % 4] = start[k / 4][k % 4] + factors[OfWeight ? k % 4 : k / 4] * capsules[k / 4][k % 4];
    });
  }

  // The other votes come straight from global memory. Past the end the last ones stand in, with a plane of
  // zeros.
  HCAPS_DEVICE void other_votes(Left& votes, int n, int piece, int lap) const {
    const int i = least(first_input_ + n, shape_.inputs - 1);
    const auto u = [&](int b) {
      const int sample = first_sample(piece, lap) + kSamples * (OfWeight ? lane_.t : lane_.g) + b;
      return static_cast<const T*>(arguments_.other.u) + shape_.u_at(least(sample, shape_.batch - 1), i);
    };
    const auto weight = [&](int e) {
      return static_cast<const T*>(arguments_.other.weight) + shape_.weight_at(i, column(piece, lap)) +
             ((OfWeight ? 2 * lane_.g : 4 * lane_.t) + e) * shape_.depth;
    };
    if constexpr (OfWeight) {
      dot_rows(votes, shape_.depth, weight, u);
    } else {
      dot_rows(votes, shape_.depth, u, weight);
    }
  }

  HCAPS_DEVICE void build(Left (&grad_votes)[kInputs], int stage, int piece, int lap) const {
    Left start = {}, capsules;
    int term = stage + Stage::kCapsules * sizeof(T);
    if constexpr (OfVotes) {
      unrolled<kInputs>([&](int n) {
        other_votes(capsules, n, piece, lap);
        add_term(grad_votes[n], start, term, n, capsules);
      });
    } else {
      load_capsules(start, stage, constant_);
      load_capsules(capsules, term);
      unrolled<kInputs>([&](int n) { add_term(grad_votes[n], start, term, n, capsules); });
      each_term(1, [&](int) {
        term += stage_.term_bytes;
        load_capsules(capsules, term);
        unrolled<kInputs>([&](int n) { add_term(grad_votes[n], grad_votes[n], term, n, capsules); });
      });
    }
  }

  // A lane has two d of two rows, which are samples or e.
  HCAPS_DEVICE void write(Quad<T> (&results)[kInputs], int piece) const {
    const auto [j, slice] = shape_.slices.split(piece);
    const int d = first_d_ + 2 * lane_.t, row = 16 * (OfWeight ? slice : piece) + 2 * lane_.g;
    const Index first = split_ * role_.split_size + unsigned(first_input_) * role_.input_size +
                        unsigned(OfWeight ? j * role_.height + row : row) * role_.row_size + d;
    const int rows = d < role_.width ? (OfWeight ? role_.height : shape_.batch) - row : 0,
              inputs = shape_.inputs - first_input_;
    const auto each_pair = [&](auto* elements, auto body) {
      elements += first;
      unrolled<2>([&](int k) {
        auto* target = elements + k * role_.row_size;
        const int count = k < rows ? inputs : 0;
        unrolled<kInputs>([&](int n) {
          if (n < count) {
            body(target, results[n].values + 2 * k);
          }
          target += role_.input_size;
        });
      });
    };
    if (role_.accumulates) {
      HCAPS_TALLY;
      each_pair(static_cast<T*>(role_.result.data), [](const T* earlier, T* pair) {
        const auto values = load_packet<2>(earlier);
        pair[0] += values[0], pair[1] += values[1];
      });
    }
    with_elements<T>(role_.result, [&](auto* elements) {
      HCAPS_TALLY;
      each_pair(elements,
                [](auto* target, const T* pair) { store_packet(target, Packet<T, 2>{{pair[0], pair[1]}}); });
    });
  }

  const GradientArguments& arguments_;
  const DenseShape& shape_;
  const GradientRole& role_;
  const Stage& stage_;
  const Lane lane_;
  const int warp_;
  const T constant_;
  unsigned split_;
  int first_d_, block_input_, first_input_, first_lap_, laps_, first_piece_, end_piece_;
  // Places in shared memory are in bytes.
  int own_capsules_, own_plane_, own_right_;
  // This thread's next copies, and the laps in which they have a source.
  int next_piece_, next_lap_ = 0, slice_;
  const Element* right_;
  int right_slot_, right_laps_[kRightCopies];
  Index term_at_;
  int term_slot_, term_laps_;
  AsyncCopy right_copies_[kRightCopies];
  QuadCopy<T> constant_copy_, term_copies_[kTermCopies];
};

template <class Math, int Terms, bool OfVotes = false>
struct GradientsKernel : Bounds<64 / sizeof(typename Math::Real) * kWarp, 1, Math::kCapability> {
  HCAPS_DEVICE static void run(const GradientArguments& arguments) {
    const unsigned first_blocks = arguments.roles[arguments.first_role].blocks;
    const bool is_first = blockIdx.x < first_blocks;
    const unsigned block = is_first ? blockIdx.x : blockIdx.x - first_blocks;
    if (is_first == bool(arguments.first_role)) {
      HCAPS_TALLY;
      Gradient<Math, Terms, true, OfVotes>(arguments, block).run();
    } else {
      HCAPS_TALLY;
      Gradient<Math, Terms, false, OfVotes>(arguments, block).run();
    }
  }
};

}  // namespace hcaps::cuda
