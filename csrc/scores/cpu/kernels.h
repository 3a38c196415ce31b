// Compiled once for each instruction set, by csrc/isa/.
#pragma once

#include "moments.h"
#include "scores.h"

namespace bk::BK_ISA {

const Kernels kernels{distance_scores, batch_moments, merged_moments, estimates};

}  // namespace bk::BK_ISA
