// A module of its own, for the planner: loading the kernels before torch could bring in a second OpenMP runtime.
#include <nanobind/nanobind.h>

#include "processor.h"

NB_MODULE(_processor, module) {
  module.def("runs", [](const char* isa) { return kvpack::processor_runs(isa); });
}
