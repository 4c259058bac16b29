// Fetches the memory of the next piece of work a few cache lines at a time, during the arithmetic of this
// one. The kernels walk their blocks with a stride, which the hardware's own prefetcher does not follow.
#pragma once

#include "platform/cpu/copies.h"

namespace hcaps::cpu::HCAPS_ISA {

class Lookahead {
 public:
  Lookahead() {}  // leaves the unused ranges unwritten

  // A window may lie past the end of its tensor, since a prefetch never faults. No tensor is ignored.
  HCAPS_INLINE void add(const Window& window) {
    if (!window.tensor || window.rows <= 0 || window.columns <= 0 || count_ == kMaxRanges) {
      return;
    }
    const Index size = element_bytes(window.tensor.dtype);
    const Index begin = reinterpret_cast<std::uintptr_t>(window.tensor.data) + window.offset * size;
    const Index lines = ceil_div(begin % kLine + window.columns * size, kLine);
    ranges_[count_++] = {begin, window.pitch * size, window.rows, lines};
    lines_ += window.rows * lines;
  }

  template <class T>
  HCAPS_INLINE void add(const T* buffer, Index offset, Index count) {
    add({{const_cast<T*>(buffer), kDtypeOf<T>}, offset, 0, 1, count});
  }

  void spread_over(Index steps) { rate_ = ceil_div(lines_, larger(steps, 1)); }

  HCAPS_INLINE void step() {
    for (Index wanted = rate_; wanted > 0;) {
      if (left_ == 0) {
        if (next_ == count_) {
          return;
        }
        Rows& range = ranges_[next_];
        line_ = range.begin;
        left_ = range.lines;
        range.begin += range.pitch;
        next_ += --range.rows == 0;
      }
      const Index lines = smaller(wanted, left_), end = line_ + lines * kLine;
      for (Index line = line_; line < end; line += kLine) {
        prefetch(reinterpret_cast<const void*>(line));
      }
      line_ = end;
      left_ -= lines;
      wanted -= lines;
    }
  }

 private:
  static constexpr int kLine = 64, kMaxRanges = 12;

  struct Rows {
    Index begin, pitch, rows, lines;
  } ranges_[kMaxRanges];
  int count_ = 0, next_ = 0;
  Index lines_ = 0, rate_ = 0;
  Index line_ = 0, left_ = 0;  // of the row under way
};

}  // namespace hcaps::cpu::HCAPS_ISA
