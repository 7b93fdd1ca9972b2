// Hands tasks out to threads one at a time, because a static split collapses when another process takes a core.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <thread>

namespace kvpack {

// GOMP_parallel, which GCC's, LLVM's and Intel's OpenMP runtimes all export: it runs work(data) on a team of threads.
// Linking a runtime could put a second pool of spinning threads beside torch's, so the binding hands over torch's own.
using RunTeam = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
inline RunTeam run_team = nullptr;

// Kept by each calling thread and never initialized, so only the parts that a format touches take up memory.
inline std::byte* scratch_memory(size_t bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    lines.reset(new Line[bytes / sizeof(Line) + 1]);
    capacity = bytes;
  }
  return reinterpret_cast<std::byte*>(lines.get());
}

// Calls task(index, scratch) for each index. Tasks must not throw.
template <class Task>
void for_each_task(size_t count, int threads, size_t scratch_bytes, const Task& task) {
  if (!count) return;
  std::byte* const scratch = scratch_memory(scratch_bytes * threads);
  std::atomic<size_t> next{0}, helpers{0};
  const std::thread::id caller = std::this_thread::get_id();
  auto work = [&] {
    std::byte* const own = scratch + scratch_bytes * (std::this_thread::get_id() == caller ? 0 : ++helpers);
    for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(index, own);
  };
  if (threads == 1 || count == 1 || !run_team) return work();
  // Always the whole team, as torch uses it: a team of another size makes OpenMP end or start threads.
  run_team([](void* closure) { (*static_cast<decltype(work)*>(closure))(); }, &work, threads, 0);
}

}  // namespace kvpack
