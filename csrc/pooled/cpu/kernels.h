// Compiled once for each instruction set, by csrc/isa/.
#pragma once

#include "backward.h"
#include "forward.h"

namespace bk::BK_ISA {

const Kernels kernels{forward, backward};

}  // namespace bk::BK_ISA
