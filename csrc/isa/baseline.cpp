#include "common/prelude.h"

#define BK_ISA baseline
// The C++ tests override these, to run another instruction set's tile shapes on any CPU.
#ifndef BK_LANES
#define BK_LANES 4
#define BK_REGISTERS 16
#endif

#include "kernels.h"
