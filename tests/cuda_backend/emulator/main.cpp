// Runs one launch of the kernel. Every buffer is an allocation of its own, so AddressSanitizer sees its ends.
//
// The input is 64-bit numbers and bytes: the grid and the threads, the size and the bytes of the arguments, and then
// for each pointer among those its place, the size and the bytes of its buffer, and its offset in there. The output is
// the workspace.
#include <cstddef>

#include "sweep.cuh"

static void read_bytes(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) emulator::fault("the input ends too soon");
}

static size_t read_number() {
  size_t number;
  read_bytes(&number, sizeof number);
  return number;
}

int main() {
  gridDim = {u32(read_number()), u32(read_number()), u32(read_number())};
  blockDim = {u32(read_number()), 1, 1};
  if (blockDim.x > 32 * KVPACK_MAX_WARPS) emulator::fault("more threads than the launch bounds allow");
  Arguments call;
  if (read_number() != sizeof call) emulator::fault("Python and the kernel disagree on the arguments' size");
  read_bytes(&call, sizeof call);

  size_t workspace_bytes = 0;
  for (size_t pointers = read_number(); pointers > 0; pointers--) {
    const size_t place = read_number(), size = read_number();
    char* buffer = static_cast<char*>(std::malloc(size));
    read_bytes(buffer, size);
    buffer += read_number();
    std::memcpy(reinterpret_cast<char*>(&call) + place, &buffer, sizeof buffer);
    if (place == offsetof(Arguments, workspace)) workspace_bytes = size;
  }

  // No warp may write a number that another has written: on a card they run in any order.
  const size_t count = workspace_bytes / 4;
  constexpr u32 kUnwritten = 0xFFDEAD00;  // a NaN that no arithmetic gives
  std::vector<u32> result(count, kUnwritten);
  u32* workspace = reinterpret_cast<u32*>(call.workspace);
  std::fill_n(workspace, count, kUnwritten);
  const u32 warps = blockDim.x / 32;
  for (u32 index = 0; index < gridDim.x * gridDim.y * gridDim.z * warps; index++) {
    const u32 block = index / warps;
    warp_index = index % warps;
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    emulator::warp.run([&] { sweep_pages(call); });
    for (size_t i = 0; i < count; i++) {
      if (workspace[i] == kUnwritten) continue;
      if (result[i] != kUnwritten) emulator::fault("two warps write the same address");
      result[i] = workspace[i], workspace[i] = kUnwritten;
    }
  }
  std::fwrite(result.data(), 4, count, stdout);
}
