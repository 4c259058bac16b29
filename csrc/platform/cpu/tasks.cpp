#include "platform/cpu/tasks.h"

#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

#include "platform/cpu/api.h"

namespace hcaps::cpu {
namespace {

std::atomic<bool> profiling{false};
std::mutex profile_lock;
std::map<std::string, double> seconds_by_kernel;

// What `#pragma omp parallel` calls under GCC. LLVM's and Intel's runtimes have it too.
using StartTeam = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

#ifdef __APPLE__
constexpr const char* kTorchLibrary = "@rpath/libtorch_cpu.dylib";  // dyld knows it by this install name
#else
constexpr const char* kTorchLibrary = "libtorch_cpu.so";
#endif

// Taken from the runtime that torch has loaded. The pragma would bring the compiler's own, and where that is
// another one, as with Clang, its idle threads spin on the cores that torch's threads need.
StartTeam team_starter() {
  static void* const entry = [] {
    void* global = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    void* torch = global ? nullptr : dlopen(kTorchLibrary, RTLD_LAZY | RTLD_NOLOAD);
    return torch ? dlsym(torch, "GOMP_parallel") : global;
  }();
  return reinterpret_cast<StartTeam>(entry);
}

// Sets its thread's treatment of subnormal numbers, for as long as it lives.
class FloatingPointMode {
 public:
  explicit FloatingPointMode(Subnormals subnormals) : before_(mode()) {
    set_mode(subnormals == Subnormals::kFlush ? before_ | kFlush : before_);
  }
  ~FloatingPointMode() { set_mode(before_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 1 << 15 | 1 << 6;  // MXCSR's FTZ and DAZ
  static std::uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(std::uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;  // FPCR's FZ
  static std::uint64_t mode() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif

  const std::uint64_t before_;
};

// Neighbouring tasks use neighbouring memory, so each thread starts with a stretch of its own.
struct alignas(64) Stretch {
  std::atomic<Index> next;
  Index end;
};

struct Job {
  TaskFunction function;
  const void* body;
  Subnormals subnormals;
  std::vector<Stretch> stretches;
  std::atomic<int> workers{0};
};

void work_on(void* argument) noexcept {
  Job& job = *static_cast<Job*>(argument);
  const int worker = job.workers++, count = job.stretches.size();
  const FloatingPointMode mode(job.subnormals);
  for (int helped = 0; worker < count && helped < count; helped++) {
    Stretch& stretch = job.stretches[(worker + helped) % count];
    for (Index task; stretch.next < stretch.end && (task = stretch.next++) < stretch.end;) {
      job.function(job.body, task, worker);
    }
  }
}

void share_out(int threads, Index tasks, TaskFunction function, const void* body, Subnormals subnormals) {
  // Staying out of OpenMP also keeps one thread safe after a fork.
  if (threads == 1 || tasks <= 1 || !is_threaded()) {
    const FloatingPointMode mode(subnormals);
    for (Index task = 0; task < tasks; task++) {
      function(body, task, 0);
    }
    return;
  }
  Job job{function, body, subnormals, std::vector<Stretch>(smaller(threads, tasks))};
  for (Index n = 0, count = job.stretches.size(); n < count; n++) {
    job.stretches[n].next = tasks * n / count;
    job.stretches[n].end = tasks * (n + 1) / count;
  }
  // The whole team is asked for even when tasks are few, since libgomp ends and restarts threads whenever
  // a team's size changes.
  team_starter()(work_on, &job, threads, 0);
}

}  // namespace

void run_tasks(const char* kernel, int threads, Index tasks, TaskFunction function, const void* body,
               Subnormals subnormals) {
  if (!profiling) {
    return share_out(threads, tasks, function, body, subnormals);
  }
  const auto start = std::chrono::steady_clock::now();
  share_out(threads, tasks, function, body, subnormals);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const std::lock_guard<std::mutex> guard(profile_lock);
  seconds_by_kernel[kernel] += elapsed.count();
}

std::map<std::string, double> profile(bool enable) {
  const std::lock_guard<std::mutex> guard(profile_lock);
  profiling = enable;
  return std::exchange(seconds_by_kernel, {});
}

bool is_threaded() { return team_starter() != nullptr; }

}  // namespace hcaps::cpu
