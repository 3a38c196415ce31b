#if defined(__x86_64__)
#include "common/prelude.h"

#define BK_ISA avx512
#define BK_AVX512
#define BK_LANES 16
#define BK_REGISTERS 32

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma"))), \
                             apply_to = function)
#include "kernels.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma")
#include "kernels.h"
#endif
#endif
