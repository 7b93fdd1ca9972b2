// Compiled once per instruction set, into the namespace KVPACK_ISA and over the header KVPACK_VECTOR_HEADER.
#include "kernels/attention-inl.h"
#include "kernels/encode-inl.h"

namespace kvpack::KVPACK_ISA {

union Scratch {
  AttentionScratch attention;
  EncodeScratch encoding;
  float observed[kObservedAtOnce * kMaxWidth];
};

inline uint32_t read_memory(const uint8_t* data, size_t part_bytes, int streams) {
  constexpr int kLookAhead = 2048;
  Uints checksum = {};
  for (const uint8_t* line = data; line < data + part_bytes; line += 64) {
    for (int stream = 0; stream < streams; stream++) {
      prefetch(uintptr_t(line + stream * part_bytes) + kLookAhead);
      for (int at = 0; at < 64; at += sizeof checksum) checksum ^= load<Uints>(line + stream * part_bytes + at);
    }
  }
  for (int lane = 1; lane < kLanes; lane++) checksum[0] ^= checksum[lane];
  return checksum[0];
}

namespace latent {
extern const LatentKernels kKernels;
}

extern const Kernels kKernels;
const Kernels kKernels = {sizeof(Scratch), attend,     finish, observe,     prepare_seal,
                          encode,          unevenness, narrow, read_memory, &latent::kKernels};

}  // namespace kvpack::KVPACK_ISA
