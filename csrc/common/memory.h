// Cuts the caller's two blocks of memory, the state and the workspace, into buffers.
#pragma once

#include <stdexcept>

#include "common/problem.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace hcaps {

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

// Runs `carve(kept, scratch)` twice: to measure, then on real memory. `kept` outlives a forward pass that
// has a state, and is laid out alike in both passes.
template <class Carve>
inline void lay_out(const Problem& problem, const Allocator& allocate, Carve carve) {
  Arena state, workspace;
  carve(problem.state ? state : workspace, workspace);
  if (state.used() > problem.state_bytes) {
    throw std::invalid_argument("the routing's state is too small");
  }
  state = Arena(reinterpret_cast<std::uintptr_t>(problem.state.data));
  workspace = Arena(allocate(workspace.used()));
  carve(problem.state ? state : workspace, workspace);
}

}  // namespace hcaps
