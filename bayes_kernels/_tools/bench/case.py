"""What a benchmark case is."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from bayes_kernels._ops.linear.op import LINEAR
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime import backends


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    batch: int | None = None
    n: int | None = None
    heads: int = 4
    head_size: int = 32
    passes: int = 5
    radius: int = 8
    d_ff: int | None = None  # None is four times the layer's width

    def shapes(self, *defaults: tuple[int, int]) -> list[tuple[int, int]]:
        """(batch, n) pairs: the one that was asked for, or else the suite's own."""
        if self.batch is None and self.n is None:
            return list(defaults)
        return [(self.batch or defaults[0][0], self.n or defaults[0][1])]

    def token_shapes(self, *defaults: tuple[int, int]) -> list[tuple[int, int]]:
        """As `shapes`, but an n without a batch size keeps the suite's number of tokens."""
        if self.batch is None and self.n is not None:
            return [(max(1, round(math.prod(defaults[0]) / self.n)), self.n)]
        return self.shapes(*defaults)

    def attention_sizes(self, batch: int, n: int) -> dict[str, int]:
        names = ("heads", "head_size", "passes", "radius")
        return {"batch": batch, "n": n} | {name: getattr(self, name) for name in names}


@dataclasses.dataclass
class Workload:
    """Inputs made ready. `check` returns the error against the reference, or raises ParityError."""

    backend: str
    ours: Callable[[], object]
    baselines: dict[str, Callable[[], object]]
    check: Callable[[], float]
    notes: dict[str, object] = dataclasses.field(default_factory=dict)
    # For the roofline, what one call of `ours` cannot avoid: floating-point operations (two for a
    # multiply-add), and the bytes of its inputs and results.
    flops: float | None = None
    bytes: float | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[], Workload]
    threads: int | None = None  # None keeps torch's setting
    # For a sweep: the name less the batch size and n, and the sizes that the work depends on.
    title: str = ""
    sizes: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)


def backend_of(op: str, x: Tensor) -> str:
    """The one that a call on such a tensor gets."""
    return backends.resolve(op, None, x.device.type, x.dtype)


def shares_dropout(weight: Tensor) -> bool:
    """Whether `fused_linear` with this weight draws the masks that its reference does."""
    p = Problem._make([weight, weight, *[None] * 8, 0.0, False, 0.0, 0.0, False, None])
    return LINEAR.choose(p, None, weight.dtype) != "pytorch"


class ParityError(RuntimeError):
    """A kernel disagrees with its reference, so its time would mean nothing."""


def parity_error(actual: Iterable[Tensor], expected: Iterable[Tensor], dtype: torch.dtype) -> float:
    error, limit = largest_error(actual, expected), tolerance(dtype)
    if not error <= limit:
        raise ParityError(f"a result is off by {error:.2g}; the limit is {limit:.2g}")
    return error


def tolerance(dtype: torch.dtype) -> float:
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def largest_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Relative to each tensor's largest element, or to 1 if that is less or it holds indices."""
    errors = [0.0]
    for ours, reference in zip(actual, expected, strict=True):
        gap = (ours.detach().to(reference.device).double() - reference.detach()).abs().max()
        size = reference.detach().abs().max().clamp(min=1) if reference.is_floating_point() else 1
        errors.append(float(gap / size))
    return math.nan if any(map(math.isnan, errors)) else max(errors)
