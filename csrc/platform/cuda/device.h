// What hardware.cuh and its stand-in in the tests both speak of.
#pragma once

#include "common/elements.h"

namespace hcaps::cuda {

constexpr int kWarp = 32;
using Word = std::uint32_t;

// All that a plan may depend on, beside the problem.
struct Device {
  int processors;
  int capability;  // 75 for 7.5
  int shared_per_block, shared_per_processor;

  bool copies_take_registers() const { return capability < 80; }

  // Blocks that a multiprocessor holds, if its registers suffice. The system keeps 1 KB for each.
  int blocks_that_fit(Index shared_bytes) const {
    return clamp(shared_per_processor / (round_up(shared_bytes, 256) + 1024), 1, 16);
  }
};

// A positive number, by which a kernel divides numbers under 2^31 with a multiplication and a shift.
class Divisor {
 public:
  struct Split {
    unsigned quotient, remainder;
  };

  Divisor() : Divisor(1) {}
  explicit Divisor(int value) : value_(value) {
    while (Index{1} << shift_ < value) {
      shift_++;
    }
    multiplier_ = (((std::uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  HCAPS_INLINE operator int() const { return value_; }
  HCAPS_INLINE Split split(unsigned number) const {
    const unsigned quotient = (unsigned(std::uint64_t{number} * multiplier_ >> 32) + number) >> shift_;
    return {quotient, number - quotient * value_};
  }

 private:
  int value_, shift_ = 0;
  unsigned multiplier_;
};

// Names a line of the sources in 16 bits, wherever they lie.
HCAPS_INLINE constexpr unsigned tally_number(const char* path, unsigned line) {
  unsigned hash = 0;
  for (; *path; path++) {
    hash = *path == '/' ? 0 : hash * 31 + *path;
  }
  return (hash + line) % 0xffff + 1;
}

}  // namespace hcaps::cuda
