// The part of DLPack's binary interface (https://dmlc.github.io/dlpack) through which torch shows its tensors to C.
#pragma once

#include <cstdint>

namespace kvpack::dlpack {

constexpr int32_t kCpu = 1;
constexpr uint32_t kMajorVersion = 1;

struct Type {
  uint8_t code, bits;
  uint16_t lanes;

  bool operator==(const Type& other) const { return code == other.code && bits == other.bits && lanes == other.lanes; }
};
constexpr Type kInt32{0, 32, 1}, kUint8{1, 8, 1}, kFloat32{2, 32, 1}, kFloat16{2, 16, 1}, kBFloat16{4, 16, 1};

// A capsule named "dltensor" points to a struct that begins with this one.
struct Tensor {
  uint8_t* data;
  int32_t device_type, device_index, axes;
  Type type;
  const int64_t *shape, *strides;  // in elements
  uint64_t byte_offset;
};

// What a capsule named "dlpack_exchange_api" points to.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void* unused[4];
  // Allocates nothing. Returns 0, or sets a Python error.
  int (*view)(void* object, Tensor* out);
};

}  // namespace kvpack::dlpack
