#include "isa.h"

#include <string_view>

#if defined(KVPACK_HAS_NEON) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#ifdef KVPACK_HAS_AVX2
#include <cpuid.h>
#endif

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

namespace {

#ifdef KVPACK_HAS_AVX2
bool runs_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool runs_avx512() {
  return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef KVPACK_HAS_NEON
bool runs_neon() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;  // every Arm Mac has the dot product instructions
#else
  return false;
#endif
}
#endif

}  // namespace

const Kernels* find_kernels(const char* name) {
  const std::string_view isa = name;
#ifdef KVPACK_HAS_AVX2
  if (isa == "avx512" && runs_avx512()) return &avx512::kKernels;
  if (isa == "avx2" && runs_avx2()) return &avx2::kKernels;
#endif
#ifdef KVPACK_HAS_NEON
  if (isa == "neon" && runs_neon()) return &neon::kKernels;
#endif
  return isa == "portable" ? &portable::kKernels : nullptr;
}

}  // namespace kvpack
