"""The Triton backend, with no fallback for the CUDA C++ kernel that draws its hard samples."""

from bayes_kernels._ops.sinkhorn import cuda_sampler, triton
from bayes_kernels._ops.sinkhorn.triton import DEVICE, DTYPES, backward, forward, saved_layout

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "saved_layout", "why_missing"]


def why_missing() -> str | None:
    return triton.why_missing() or cuda_sampler.why_missing()
