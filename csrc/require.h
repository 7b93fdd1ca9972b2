// Refusals, which reach Python as ValueError.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace kvpack {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

[[noreturn]] inline void refuse_value(const char* name, int64_t value, int64_t least, int64_t most) {
  throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) + ", but must be from " +
                              std::to_string(least) + " to " + std::to_string(most) + ".");
}

inline void require_within(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) refuse_value(name, value, least, most);
}

}  // namespace kvpack
