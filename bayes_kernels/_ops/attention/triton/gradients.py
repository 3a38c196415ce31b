"""The launch that computes every gradient. A program's number decides which it works on."""

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Inputs, Scalars, Strided, Upstream
from bayes_kernels._ops.attention.triton.parameter_grads import Parts, bias_part, relaxed_part
from bayes_kernels._ops.attention.triton.slopes import select_upstream
from bayes_kernels._ops.attention.triton.tiles import in_head, select_head, store_rows, within
from bayes_kernels._ops.attention.triton.token_grads import key_gradients, query_gradient

_COUNTS = ["bias_parts", "bias_programs", "relaxed_parts", "relaxed_programs", "batch"]


@triton.jit(do_not_specialize=_COUNTS)
def attention_gradients(
    inputs: Inputs, s: Scalars, upstream: Upstream, weight: tl.tensor,
    grad_query: Strided, grad_key: Strided, grad_value: Strided,
    bias_ptr: tl.tensor, bias_parts: tl.tensor, bias_size: tl.tensor, bias_programs: tl.tensor,
    relaxed_ptr: tl.tensor, relaxed_parts: tl.tensor, relaxed_size: tl.tensor,
    relaxed_programs: tl.tensor, by_rank: Strided, block: tl.tensor, batch: tl.tensor,
    RELAXED: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """`weight` is that of a pass in the output: 1 / k, or 1 if the passes are not averaged."""
    # Triton 3.6 loses the constants of a nested argument inside a branch, unless it is rebuilt.
    inputs, upstream = Inputs(*inputs), Upstream(*upstream)
    bias = Parts(bias_ptr, bias_parts, bias_size, bias_programs)
    relaxed = Parts(relaxed_ptr, relaxed_parts, relaxed_size, relaxed_programs)
    program = tl.program_id(0)
    if program < relaxed.programs:
        if RELAXED:
            relaxed_part(inputs, s, upstream, by_rank, block, relaxed, batch, program, C)
    elif program < relaxed.programs + bias.programs:
        bias_part(inputs, s, upstream, bias, batch, program - relaxed.programs, C)
    else:
        program -= relaxed.programs + bias.programs
        key_tiles, query_tiles = tl.cdiv(s.n, C.cols), tl.cdiv(s.n + C.shift, C.cols)
        x = select_head(inputs, s, program // (key_tiles + query_tiles), C)
        up = select_upstream(upstream, x)
        tile = program % (key_tiles + query_tiles)
        if tile < key_tiles:
            dk, dv = key_gradients(x, up, tile * C.cols, C)
            j = tile * C.cols + tl.arange(0, C.cols)
            store_rows(in_head(grad_key, x.b, x.h), j, j < s.n, dk * (weight * s.scale), C)
            store_rows(in_head(grad_value, x.b, x.h), j, j < s.n, dv * (weight * s.keep_scale), C)
        else:
            start = (tile - key_tiles) * C.cols - C.shift
            dq = query_gradient(x, up, start, C) * (weight * s.scale)
            i = start + tl.arange(0, C.cols)
            store_rows(in_head(grad_query, x.b, x.h), i, within(i, s.n), dq, C)
