"""What a parity case is, and its verdict."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._tools.bench.case import largest_error, tolerance

FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
Shape = tuple[int, int, int, int]  # B, H, n and d


class Comparison(NamedTuple):
    """A backend's work, which can be repeated and timed, and what it should give after `seed`."""

    run: Callable[[], list[Tensor]]
    expected: list[Tensor]

    def error(self) -> float:
        seed()
        return largest_error(self.run(), self.expected)


class Case(NamedTuple):
    name: str
    dtypes: tuple[torch.dtype, ...]
    prepare: Callable[[str, str, torch.dtype], Comparison]  # for a backend, a device and a dtype
    unlike: tuple[str, ...] = ()  # backends that draw other noise than the reference
    proves: bool = False  # whether, in its first dtype, it is the op's proof on a new card
    slack: float = 1.0  # times the usual tolerance, in 16 bits


class Verdict(NamedTuple):
    error: float | None  # None if there is no finite one
    tolerance: float
    failure: str | None


def case(
    name: str, dtypes: tuple[torch.dtype, ...], prepare: Callable[..., Comparison], *args: Any,
    unlike: tuple[str, ...] = (), proves: bool = False, **options: Any,
) -> Case:  # fmt: skip
    return Case(name, dtypes, functools.partial(prepare, *args, **options), unlike, proves)


def lacks_memory(cause: str) -> bool:
    """Such a failure says nothing about a kernel."""
    return "out of memory" in cause or "ALLOC_FAILED" in cause


def seed() -> None:
    """One seed gives two runs the same noise and dropout."""
    torch.manual_seed(1)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Some containers let fp32 products use tf32 by default, which no tolerance here allows for."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def judge(case: Case, backend: str, device: str, dtype: torch.dtype) -> Verdict:
    limit = tolerance(dtype) * (case.slack if dtype.itemsize == 2 else 1)
    try:
        with full_precision():
            torch.manual_seed(0)
            error = case.prepare(backend, device, dtype).error()
    except Exception as crash:  # one backend's fault must not hide the state of the others
        return Verdict(None, limit, f"{type(crash).__name__}: {crash}")
    failure = None if error <= limit else f"a result is off by {error:.2g}"
    return Verdict(error if math.isfinite(error) else None, limit, failure)


def against_float64(op: Callable[..., Any], backend: str, *leaves: Tensor) -> Comparison:
    """Values, then gradients."""
    upstream: dict[tuple[int, torch.dtype], Tensor] = {}

    def run(chosen: str, inputs: list[Tensor]) -> list[Tensor]:
        out = op(*inputs, backend=chosen)
        outputs = [out] if isinstance(out, Tensor) else list(out)
        floats = [x for x in outputs if x.is_floating_point()]
        for index, x in enumerate(floats):
            if (index, x.dtype) not in upstream:
                upstream[index, x.dtype] = exact_noise(x.shape, index).to(x)
        given = [upstream[index, x.dtype] for index, x in enumerate(floats)]
        return [*outputs, *torch.autograd.grad(floats, inputs, given)]

    seed()
    exact = run("reference", [x.detach().double().requires_grad_() for x in leaves])
    own = [x.detach().requires_grad_() for x in leaves]
    return Comparison(lambda: run(backend, own), [x.detach() for x in exact])


def exact_noise(shape: tuple[int, ...], index: int = 0) -> Tensor:
    """Exact in every dtype, and drawn from a generator of its own."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(2 + index)).bfloat16()
