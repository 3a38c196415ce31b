"""Keeps torch.compile out of the loader. Apart, because the decorator takes seconds to import."""

import torch

from bayes_kernels._runtime.backends import resolve


@torch.compiler.assume_constant_result
def resolve_while_tracing(
    op: str,
    backend: str | None,
    device: str,
    dtype: torch.dtype,
    obstacle: str | None,
    suited: bool,
    preferred: str | None,
) -> str:
    return resolve(op, backend, device, dtype, obstacle, suited, preferred)
