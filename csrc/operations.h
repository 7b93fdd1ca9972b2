// The threaded operations on a paged cache.
#pragma once

#include "isa.h"

namespace kvpack {

// Attends if the call has an output, and then stores if it has keys. Throws std::invalid_argument, before it writes
// anything, unless every address that the call implies lies within the extents that it states. Throws
// std::overflow_error, before it stores anything, if the exact rows are float16 and a new float32 row does not suit
// them.
void run(const Kernels& kernels, const Call& call, int threads);

void check(const Call& call, int threads);
void attend(const Kernels& kernels, const Call& call, int threads);
void store(const Kernels& kernels, const Call& call, int threads);

}  // namespace kvpack
