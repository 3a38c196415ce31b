// Compiled once for each instruction set, by csrc/isa/.
#pragma once

#include "around.h"
#include "backward.h"
#include "forward.h"

namespace bk::BK_ISA {

const Kernels kernels{forward, backward, before, after, after_backward, before_backward};

}  // namespace bk::BK_ISA
