// Address space that reads as zeros, and takes memory only where it is written.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>
#include <utility>

namespace kvpack::ggml {

class LazyMemory {
 public:
  explicit LazyMemory(size_t size = 0) : data_(size ? map(nullptr, size, 0) : nullptr), size_(size) {}
  LazyMemory(LazyMemory&& other) noexcept { *this = std::move(other); }
  LazyMemory& operator=(LazyMemory&& other) noexcept {
    std::swap(data_, other.data_), std::swap(size_, other.size_);
    return *this;
  }
  ~LazyMemory() {
    if (data_) munmap(data_, size_);
  }

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  void clear() { map(data_, size_, MAP_FIXED); }

  // Gives back the whole system pages within a part of such memory.
  static void discard(void* data, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), at = reinterpret_cast<uintptr_t>(data);
    const uintptr_t first = (at + page - 1) / page * page, last = (at + size) / page * page;
    if (first < last) map(reinterpret_cast<void*>(first), last - first, MAP_FIXED);
  }

 private:
  static uint8_t* map(void* at, size_t size, int flags) {
    void* const data =
        mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    return static_cast<uint8_t*>(data);
  }

  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace kvpack::ggml
