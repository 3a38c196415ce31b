"""The function that the layers call."""

from torch import Tensor

from bayes_kernels._ops.pooled.op import POOLED
from bayes_kernels._ops.pooled.problem import Problem
from bayes_kernels._runtime.checks import check_dense


def pooled_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """(B, n, in) to (B, out): the maximum of `relu(linear(input))` over the real tokens.

    Where `mask` (B, n) is False, `input` may hold anything, and gets no gradient. A sample with no
    real token gives zeros. One token takes a feature's whole gradient, even if others tie with it.
    """
    check_dense({"input": input, "weight": weight}, {"bias": bias, "mask": mask})
    return POOLED(Problem(input, weight, bias, mask), backend)[0]
