"""The bias of pairs of tokens, by the difference of their slots: as a term, or as a factor."""

import triton
import triton.language as tl

from bayes_kernels._ops.attention.problem import RELAXED_LOG_CAP
from bayes_kernels._ops.attention.triton.layout import Head
from bayes_kernels._ops.attention.triton.tiles import address

# The bias in the scores' unit; its exponential; and that less 1, capped for `relaxed`.
TERM, FACTOR, EXCESS = map(tl.constexpr, range(3))
_LOG_CAP = tl.constexpr(RELAXED_LOG_CAP)


@triton.jit
def bias_at(x: Head, index: tl.tensor, FORM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """From memory, at R + slot_j - slot_i."""
    near = tl.cast(index, tl.uint32) <= tl.cast(2 * x.s.radius, tl.uint32)
    b = tl.load(address(x.bias, 0, index), mask=near, other=0.0).to(tl.float32)
    if FORM == TERM:
        value = C.unit * b
    elif FORM == FACTOR:
        value = tl.exp(b)
    else:
        series = b * (1 + b * (1 / 2 + b * (1 / 6 + b * (1 / 24 + b * (1 / 120)))))
        value = tl.where(tl.abs(b) < 0.1, series, tl.exp(tl.minimum(b, _LOG_CAP)) - 1)
    return value


@triton.jit
def bias_table(x: Head, FORM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Its last entry is beyond the band. With shuffles it is a scalar that differs by lane."""
    if C.shuffles:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [x.h], tl.int32, True, 1)
        table = bias_at(x, lane, FORM, C)
    elif C.table:
        table = bias_at(x, tl.arange(0, C.table), FORM, C)
    else:
        table = x.h  # unused
    return table


@triton.jit
def bias_tile(
    x: Head, table: tl.tensor, origins: tl.tensor, slots: tl.tensor,
    FORM: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The queries' origins and the keys' slots broadcast against each other."""
    index = origins + slots
    if C.table:
        index = tl.minimum(index.to(tl.uint32), C.table - 1).to(tl.int32)
        if C.shuffles:
            code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
            bias = tl.inline_asm_elementwise(code, "=f,f,r", [table, index], tl.float32, True, 1)
        else:
            bias = tl.reshape(tl.gather(table, tl.ravel(index), 0), index.shape)
    else:
        bias = bias_at(x, index, FORM, C)
    return bias
