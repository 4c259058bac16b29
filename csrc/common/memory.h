// Cuts the caller's blocks of memory into buffers.
#pragma once

#include <cstddef>
#include <functional>

#include "common/elements.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace hcaps {

// Returns that many bytes on the problem's device, aligned to 64. They last until the next request, or
// until the call has run.
using Allocator = std::function<std::uintptr_t(std::size_t)>;

class Arena {
 public:
  HCAPS_INLINE explicit Arena(std::uintptr_t base = 0) : base_(base) {}

  template <class T>
  HCAPS_INLINE T* take(Index count) {
    const std::uintptr_t start = base_ + used_;
    const Index bytes = count * sizeof(T);
    used_ += round_up(bytes, 64) + kGap;
#ifdef __SANITIZE_ADDRESS__
    if (base_) {
      ASAN_POISON_MEMORY_REGION(reinterpret_cast<void*>(start + bytes), base_ + used_ - start - bytes);
    }
#endif
    return reinterpret_cast<T*>(start);
  }
  HCAPS_INLINE std::size_t used() const { return used_; }

 private:
  // Lets AddressSanitizer see a step from one buffer into the next.
  static constexpr Index kGap = 64;

  std::uintptr_t base_;
  std::size_t used_ = 0;
};

// Runs `carve(workspace)` twice: to measure, then on real memory.
template <class Carve>
inline void lay_out(const Allocator& allocate, Carve carve) {
  Arena workspace;
  carve(workspace);
  workspace = Arena(allocate(workspace.used()));
  carve(workspace);
}

}  // namespace hcaps
