#if defined(__x86_64__)
#include "common/prelude.h"

#define BK_ISA avx2
#define BK_AVX2
#define BK_LANES 8
#define BK_REGISTERS 16

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#include "kernels.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx2,fma")
#include "kernels.h"
#endif
#endif
