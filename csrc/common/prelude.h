// Everything that must be read before a `target` pragma. Inline code from these headers is shared
// between instruction sets by the linker, so it has to be compiled for the baseline.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common/isa.h"
#include "common/parallel.h"
#include "common/tensor.h"

// The op being built: its folder is on the include path.
#include "api.h"
