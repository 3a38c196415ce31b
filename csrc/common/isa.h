// Run-time choice of instruction set.
//
// Each op is a library of its own. Its api.h defines `Kernels`, a table of entry points, and its
// kernels.h fills that table in. csrc/isa/*.cpp compile kernels.h once per instruction set.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace bk {

struct Kernels;
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace baseline { extern const Kernels kernels; }

// The instruction sets that this CPU runs, fastest first.
inline const std::vector<std::pair<std::string, const Kernels*>>& supported_isas() {
  static const auto found = [] {
    std::vector<std::pair<std::string, const Kernels*>> isas;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      isas.emplace_back("avx512", &avx512::kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      isas.emplace_back("avx2", &avx2::kernels);
#elif defined(__aarch64__)
    isas.emplace_back("neon", &neon::kernels);
#endif
    isas.emplace_back("baseline", &baseline::kernels);
    return isas;
  }();
  return found;
}

inline const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, table] : supported_isas())
    if (name == isa) return *table;
  throw std::invalid_argument("this CPU does not run the instruction set '" + isa + "'");
}

}  // namespace bk
