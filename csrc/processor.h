#pragma once

#include <string_view>

namespace kvpack {

// Whether this build has kernels of that name, and this processor can run them.
bool processor_runs(std::string_view isa);

}  // namespace kvpack
