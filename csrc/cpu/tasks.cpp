#include "cpu/tasks.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

#include "cpu/api.h"

namespace hcaps::cpu {
namespace {

std::atomic<bool> profiling{false};
std::mutex profile_lock;
std::map<std::string, double> seconds_by_kernel;

void share_out(int threads, Index tasks, TaskFunction function, const void* body) {
  // Staying out of OpenMP also keeps one thread safe after a fork.
  if (threads == 1 || tasks <= 1) {
    for (Index task = 0; task < tasks; task++) {
      function(body, task, 0);
    }
    return;
  }
  // The whole team is asked for even when tasks are few, since libgomp ends and restarts threads whenever
  // a team's size changes.
  std::atomic<int> workers{0};
  std::atomic<Index> next{0};
#pragma omp parallel num_threads(threads)
  {
    const int worker = workers++;
    if (worker < tasks) {
      for (Index task = next++; task < tasks; task = next++) {
        function(body, task, worker);
      }
    }
  }
}

}  // namespace

void run_tasks(const char* kernel, int threads, Index tasks, TaskFunction function, const void* body) {
  if (!profiling) {
    return share_out(threads, tasks, function, body);
  }
  const auto start = std::chrono::steady_clock::now();
  share_out(threads, tasks, function, body);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const std::lock_guard<std::mutex> guard(profile_lock);
  seconds_by_kernel[kernel] += elapsed.count();
}

std::map<std::string, double> profile(bool enable) {
  const std::lock_guard<std::mutex> guard(profile_lock);
  profiling = enable;
  return std::exchange(seconds_by_kernel, {});
}

bool is_threaded() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

}  // namespace hcaps::cpu
