// Hands tasks out to threads one at a time, because a static split collapses when another process takes a core.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace kvpack {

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
  std::byte* const scratch = scratch_memory(scratch_bytes * threads);
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    std::atomic<size_t> next{0};
    // Always the whole team, as torch uses it: a team of another size makes OpenMP end or start threads.
#pragma omp parallel num_threads(threads)
    for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      task(index, scratch + scratch_bytes * omp_get_thread_num());
    }
    return;
  }
#endif
  for (size_t index = 0; index < count; index++) task(index, scratch);
}

}  // namespace kvpack
