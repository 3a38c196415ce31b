#if defined(__aarch64__)
#include "common/prelude.h"

#define BK_ISA neon
#define BK_LANES 4
#define BK_REGISTERS 32

#include "kernels.h"
#endif
