// Runs a grid, one block at a time. Each warp goes as far as it can before the next one starts, in either
// order, so that a missing barrier gives a wrong result. Shared memory starts as NaN, and an asynchronous
// copy's target stays NaN until it is waited for. On a T4 it keeps its old bytes until the copy is finished.
#include <cxxabi.h>

#include <deque>
#include <memory>
#include <vector>

#include "fiber.h"
#include "machine.h"

namespace hcaps::cuda {

Coordinate threadIdx, blockIdx, blockDim;
shim::Settings shim::settings;

namespace {

using shim::settings;
namespace recorder = shim::recorder;

constexpr int kMaxThreads = 1024;
constexpr std::size_t kStackBytes = 64 * 1024 + 192;  // the odd part spreads the stacks over cache sets

enum class Stop { kWarpMeeting, kBarrier, kFinished };

struct Copy {
  void* target;
  char bytes[16];
};

struct Fiber {
  Context context;
  Stop stop;
  Site site;
  int unfinished_copies;
  std::vector<Copy> copies;  // finished, and not yet waited for
};

std::deque<shim::KernelRecord>& records() {
  static std::deque<shim::KernelRecord> all;
  return all;
}

Fiber fibers[kMaxThreads];
Context scheduler;
std::vector<char> shared;
const std::function<void()>* kernel;
const char* fault;
long launches;

void require(bool holds, const char* otherwise) {
  if (!holds) {
    throw std::runtime_error(std::string("host shim: ") + otherwise);
  }
}

void yield(Stop stop, Site site = {}) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  fiber.site = site;
  fiber.context.switch_to(scheduler);
}

void enter_fiber() {
  (*kernel)();
  const Fiber& fiber = fibers[threadIdx.x];
  shim::check(!fiber.unfinished_copies && fiber.copies.empty(), "a thread ended with a copy in flight");
  yield(Stop::kFinished);
}

unsigned in_order(unsigned position, unsigned count) {
  return settings.reversed ? count - 1 - position : position;
}

Stop run_warp(int warp) {
  Fiber* lanes = fibers + warp * kWarp;
  do {
    for (int position = 0; position < kWarp; position++) {
      threadIdx.x = warp * kWarp + in_order(position, kWarp);
      scheduler.switch_to(fibers[threadIdx.x].context);
      require(!fault, fault);
    }
    for (int lane = 1; lane < kWarp; lane++) {
      require(lanes[lane].stop == lanes[0].stop && lanes[lane].site == lanes[0].site,
              "part of a warp missed a shuffle, mma or barrier");
    }
    if (recorder::is_on) {
      recorder::end_of_warp_run();
    }
  } while (lanes[0].stop == Stop::kWarpMeeting);
  return lanes[0].stop;
}

void run_block(int threads) {
  static const std::unique_ptr<char[]> stacks(new char[kMaxThreads * kStackBytes]);
  std::fill(shared.begin(), shared.end(), char(0xff));
  for (int thread = 0; thread < threads; thread++) {
    fibers[thread].context.prepare(&stacks[thread * kStackBytes], kStackBytes, enter_fiber);
    fibers[thread].unfinished_copies = 0;
    fibers[thread].copies.clear();
  }
  for (const int warps = threads / kWarp;;) {
    int finished = 0;
    for (int position = 0; position < warps; position++) {
      finished += run_warp(in_order(position, warps)) == Stop::kFinished;
    }
    if (finished == warps) {
      return;
    }
    for (int warp = 0; warp < warps; warp++) {
      require(finished == 0 && fibers[warp * kWarp].site == fibers[0].site,
              "part of a block missed a barrier");
    }
  }
}

bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % smaller(bytes, 16) == 0;
}

}  // namespace

void __syncthreads(Site site) { yield(Stop::kBarrier, site); }
char* shared_memory() { return shared.data(); }
Device describe_device(int) { return settings.device; }

bool copies_take_registers() { return settings.device.copies_take_registers(); }

// The source is read at once, so that the kernel cannot count on a later write to it.
void AsyncCopy::start(void* target, const void* source, bool present, bool wanted) {
  shim::check(!target_, "a copy was started again before it was finished");
  if (!wanted) {
    return;
  }
  shim::check(shim::is_shared(target, 16) && is_aligned(target, 16) && is_aligned(source, 16),
              "an asynchronous copy is misplaced");
  target_ = target;
  fibers[threadIdx.x].unfinished_copies++;
  memset(bytes_, 0, 16);
  if (present) {
    memcpy(bytes_, source, 16);
    recorder::access(nullptr, source, 16, false);
  }
  recorder::access(__builtin_return_address(0), target, 16, true);
  if (!copies_take_registers()) {  // the target may change at any time from now on
    memset(target, 0xff, 16);
  }
}

// Before compute capability 8.0 this is the store from registers.
void AsyncCopy::finish(void* target, bool wanted) {
  shim::check(target_ == (wanted ? target : nullptr), "a copy was not finished as it was started");
  if (!wanted) {
    return;
  }
  target_ = nullptr;
  Fiber& fiber = fibers[threadIdx.x];
  fiber.unfinished_copies--;
  memcpy(copies_take_registers() ? target : fiber.copies.emplace_back(Copy{target}).bytes, bytes_, 16);
}

void wait_for_copies() {
  for (const Copy& copy : fibers[threadIdx.x].copies) {
    memcpy(copy.target, copy.bytes, 16);
  }
  fibers[threadIdx.x].copies.clear();
}

void shim::check(bool holds, const char* otherwise) {
  if (!holds) {
    fault = otherwise;
    yield(Stop::kFinished);
  }
}

bool shim::is_shared(const void* address, int bytes) {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(shared.data());
  return offset < shared.size() && offset + bytes <= shared.size();
}

bool shim::meet_warp(Site site) {
  yield(Stop::kWarpMeeting, site);
  return lane() == in_order(0, kWarp);
}

void shim::note_access(const void* address, int bytes, bool writes) {
  check(is_aligned(address, bytes), "an access is misaligned");
  recorder::access(__builtin_return_address(0), address, bytes, writes);
}

void shim::fail_if_told_to() {
  if (settings.error) {
    throw Error(settings.error, "simulated error " + std::to_string(settings.error));
  }
}

shim::KernelRecord* shim::enrol(const std::type_info& kernel, int (*max_threads)(bool), int capability) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr), free);
  return &records().emplace_back(KernelRecord{name.get(), max_threads, capability});
}

void shim::run_grid(KernelRecord& record, unsigned blocks, int threads, int shared_bytes,
                    const std::function<void()>& body) {
  require(blocks > 0 && blocks <= 0x7fffffff, "a grid is empty or too large");
  require(threads > 0 && threads <= kMaxThreads && threads % kWarp == 0,
          "a block is not 1 to 32 whole warps");
  require(threads <= record.max_threads(copies_take_registers()),
          "a block is larger than its kernel's launch bounds");
  require(shared_bytes <= settings.device.shared_per_block, "a block wants too much shared memory");
  require(record.capability <= settings.device.capability, "a kernel is not built for this GPU");
  fail_if_told_to();
  launches++;
  record.launches++;
  if (!settings.executes) {
    return;
  }
  shared = std::vector<char>(shared_bytes);  // of the exact size, for AddressSanitizer
  kernel = &body;
  fault = nullptr;
  blockDim.x = threads;
  const auto run = [&](unsigned block) {
    blockIdx.x = block;
    run_block(threads);
  };
  if (recorder::is_on) {
    return recorder::count_launch(record, blocks, threads, shared_bytes, run);
  }
  for (unsigned position = 0; position < blocks; position++) {
    run(in_order(position, blocks));
  }
}

// For the tests, through ctypes. Returns the number of launches since the last call.
EXPORTED long configure_shim(const Device* device, int reversed, int executes, int error, double distortion) {
  settings = {*device, bool(reversed), bool(executes), error, distortion};
  return std::exchange(launches, 0);
}

// A line for each compiled kernel: its launches so far, and its name.
EXPORTED const char* list_kernels() {
  static std::string lines;
  lines.clear();
  for (const shim::KernelRecord& record : records()) {
    lines += std::to_string(record.launches) + " " + record.name + "\n";
  }
  return lines.c_str();
}

}  // namespace hcaps::cuda
