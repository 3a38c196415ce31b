"""The kernel in csrc/sinkhorn/cuda/, which draws hard samples for both GPU backends."""

import torch
from torch import Tensor

from bayes_kernels._runtime import cuda
from bayes_kernels._runtime.native import view


def why_missing() -> str | None:
    return cuda.why_missing("sinkhorn")


def sample_hard(scores: Tensor, key: Tensor | None, noise_scale: float, out: Tensor) -> None:
    """Fills in contiguous (n_samples, M, n, n) matchings for (M, n, n) scores."""
    # The kernel keeps the noisy scores in its result, which therefore has to be fp32.
    scores = scores.float()
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    key = None if key is None else key.contiguous()
    arguments = view(scores), len(scores), view(key), noise_scale, view(wide)
    cuda.launch("sinkhorn", "sample_hard", wide.flatten(0, 1), *arguments)
    if wide is not out:
        out.copy_(wide)
