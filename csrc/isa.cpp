#include "isa.h"

#include "processor.h"

namespace kvpack {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

const Kernels* find_kernels(const char* name) {
  const std::string_view isa = name;
  if (!processor_runs(isa)) return nullptr;
#ifdef KVPACK_HAS_AVX2
  if (isa == "avx512") return &avx512::kKernels;
  if (isa == "avx2") return &avx2::kKernels;
#endif
#ifdef KVPACK_HAS_NEON
  if (isa == "neon") return &neon::kKernels;
#endif
  return &portable::kKernels;
}

}  // namespace kvpack
