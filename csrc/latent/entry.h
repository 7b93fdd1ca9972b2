#pragma once

#include "binding.h"

namespace kvpack {

// `run_latent` of _native.pyi.
PyObject* run_latent_call(Fields arguments);

}  // namespace kvpack
