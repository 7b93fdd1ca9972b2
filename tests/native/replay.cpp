// Runs kernel calls that arrive on standard input, so that Python can test builds that it cannot load: for another
// processor, with emulated instructions, or with sanitizers. tests/support/replay.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "latent/latent.h"
#include "operations.h"
#include "parallel.h"
#include "pool_layout.h"

// Null in the builds that link no OpenMP runtime, which then use one thread.
extern "C" __attribute__((weak)) void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);

namespace kvpack::KVPACK_ISA {
extern const Kernels kKernels;
}

namespace {

using namespace kvpack;

// Each is an allocation of its own, so a sanitizer sees its true bounds.
std::vector<std::vector<uint8_t>> buffers;

void read_bytes(void* to, size_t count) {
  if (count && std::fread(to, 1, count, stdin) != count) std::exit(0);
}

template <class T = int64_t>
T read() {
  T value;
  read_bytes(&value, sizeof value);
  return value;
}

int32_t read_int() { return static_cast<int32_t>(read()); }

template <class T>
T* read_pointer() {
  const int64_t buffer = read(), offset = read();
  return buffer < 0 ? nullptr : reinterpret_cast<T*>(buffers[buffer].data() + offset);
}

// Braces evaluate from left to right.
Tensor read_tensor() {
  return {read_pointer<uint8_t>(), Dtype(read_int()), read(), read(), read(), read(), read(), read(), read()};
}

std::string read_text() {
  std::string text(read(), ' ');
  read_bytes(text.data(), text.size());
  return text;
}

Pool read_pool(bool keys) {
  static std::vector<HeadLayout> layouts[2];
  MethodFacts method{read_text(), read_text(), read_int(), std::vector<int32_t>(read())};
  for (int32_t& bits : method.head_bits) bits = read_int();
  const int32_t width = read_int();
  const auto& heads = layouts[keys] = lay_out_heads(method, width, keys, {read(), read(), read()});
  return {heads[0].format.family, width,        read_pointer<uint8_t>(), read(), read(), heads.data(),
          read_pointer<float>(),  read_tensor()};
}

Call read_call() {
  return {{read_pool(true),
           read_pool(false),
           read_int(),
           read_int(),
           read_int(),
           read_pointer<int32_t>(),
           read_pointer<Span>(),
           read_pointer<float>(),
           read_pointer<float>(),
           {read_pointer<float>(), read_pointer<float>()},
           read() != 0},
          read_tensor(),
          read_tensor(),
          read_tensor(),
          read_tensor(),
          read_pointer<float>(),
          {float(read<double>()), float(read<double>()), read_int(), read_int(), read_pointer<float>()},
          read() != 0};
}

}  // namespace

int main() {
  run_team = GOMP_parallel;
  while (true) {
    buffers.clear();
    buffers.resize(read());
    for (auto& buffer : buffers) {
      buffer.resize(read());
      read_bytes(buffer.data(), buffer.size());
    }
    std::string refusal;
    try {
      const LatentCall call{
          read_call(), read() != 0, read() != 0, {read_pointer<int32_t>(), read_int(), read(), read()}};
      call.latent || call.sparse ? run_latent(KVPACK_ISA::kKernels, call, 2) : run(KVPACK_ISA::kKernels, call, 2);
    } catch (const std::exception& error) {
      refusal = error.what();
    }
    std::printf("%s\n", refusal.c_str());
    for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}
