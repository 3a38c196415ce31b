"""The parity cases of the `check` command: few, but with a case for each kernel's every path."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels import (
    fused_linear,
    gumbel_sinkhorn,
    linear_assignment,
    permuted_attention,
    sinkhorn,
)
from bayes_kernels._private import (
    Batch,
    PassesToPool,
    distance_scores,
    draw_key,
    jittered_orders,
    matched_orders,
    observe,
    pass_summary,
    pooled_linear,
    pooled_passes,
    repeated_orders,
    state_size,
)

# What a backend gives, and what it should.
Results = tuple[list[Tensor], list[Tensor]]

FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64


class Case(NamedTuple):
    name: str
    dtypes: tuple[torch.dtype, ...]
    results: Callable[[str, str, torch.dtype], Results]  # of a backend, a device and a dtype
    unlike: tuple[str, ...] = ()  # backends that draw other noise than the reference


def _against_float64(op: Callable[..., Any], backend: str, *leaves: Tensor) -> Results:
    """Values, then gradients. One seed gives both runs the same noise and dropout."""

    def run(chosen: str, inputs: list[Tensor]) -> list[Tensor]:
        torch.manual_seed(1)
        out = op(*(x.requires_grad_() for x in inputs), backend=chosen)
        outputs = [out] if isinstance(out, Tensor) else list(out)
        upstream = [torch.randn(x.shape).bfloat16().to(x) for x in outputs]  # exact in each dtype
        return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]

    exact = run("reference", [x.detach().double() for x in leaves])
    return run(backend, [x.detach() for x in leaves]), exact


def _attention(
    shape: tuple[int, int, int, int], backend: str, device: str, dtype: torch.dtype, *,
    spread: float = 1e6, mask: str | None = None, block: int = 0, cancels: bool = False,
    **options: Any,
) -> Results:  # fmt: skip
    torch.manual_seed(0)
    batch, heads, n, _ = shape
    positions = (torch.arange(n) + spread * torch.randn(3, n)).argsort().argsort().to(device)
    if mask == "padding":
        lengths = torch.linspace(n, 0, batch).view(batch, 1, 1, 1)
        options["attn_mask"] = (torch.arange(n) < lengths).to(device)
    elif mask == "pairs":
        options["attn_mask"] = (torch.rand(batch, heads, n, n) < 0.7).to(device)
    leaves = [torch.randn(shape).to(device, dtype) for _ in range(3)]
    leaves.append(2 * torch.randn(heads, 9).to(device))
    if cancels:
        _plant_cancellation(leaves[0], leaves[1], positions[0], leaves[3])
    if block:
        leaves.append(torch.zeros(3, block, block, device=device))

    def attend(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor, relaxed: Tensor | None = None, **chosen: Any
    ) -> Any:
        return permuted_attention(q, k, v, positions, bias, relaxed=relaxed, **options, **chosen)

    return _against_float64(attend, backend, *leaves)


def _plant_cancellation(query: Tensor, key: Tensor, slots: Tensor, bias: Tensor) -> None:
    """A few queries look only at the token in the next slot, which the bias then takes away."""
    tokens = slots.argsort()
    query[:, :, tokens[:-1:300]] = 4 * key[:, :, tokens[1::300]]
    bias[:, bias.shape[1] // 2 + 1] = -30


def _sinkhorn(
    op: Callable[..., Tensor], count: int, n: int, backend: str, device: str, dtype: torch.dtype, *,
    forbidden: float = 0.0, ragged: bool = False, **options: Any,
) -> Results:  # fmt: skip
    torch.manual_seed(0)
    scores = 2 * torch.randn(count, n, n)
    scores[(torch.rand_like(scores) < forbidden) & ~torch.eye(n, dtype=torch.bool)] = -math.inf
    if ragged:
        options["sizes"] = torch.linspace(0, n, count).long().to(device)
    return _against_float64(functools.partial(op, **options), backend, scores.to(device, dtype))


def _assignment(
    count: int, rows: int, columns: int, backend: str, device: str, dtype: torch.dtype
) -> Results:
    """Costs are a term for the row, one for the column, and a slack that is 0 on one matching.

    Columns outside it have the highest term, so that it is the only best. All sums are exact.
    """
    torch.manual_seed(0)
    best = torch.rand(count, columns).argsort()[:, :rows]
    slack = torch.randint(1, 1000, (count, rows, columns)).scatter(2, best.unsqueeze(2), 0)
    by_column = best.new_zeros(count, columns).scatter(1, best, -torch.randint_like(best, 2000))
    cost = slack + torch.randint(2000, (count, rows, 1)) + by_column.unsqueeze(1)
    cost = cost.to(device, dtype)
    found = linear_assignment(cost, backend=backend)
    rows_of = linear_assignment(-cost.mT, maximize=True, backend=backend)
    wrong = (found.cpu() != best) | (rows_of.cpu().gather(1, best) != torch.arange(rows))
    return [wrong], [torch.zeros_like(wrong)]


def _linear(
    rows: int, width: int, out: int, backend: str, device: str, dtype: torch.dtype, *,
    norm: bool = False, **options: Any,
) -> Results:  # fmt: skip
    torch.manual_seed(0)
    shapes = {"input": (rows, width), "weight": (out, width), "bias": (out,)}
    if norm:
        shapes |= {"residual": (rows, out), "norm_weight": (out,), "norm_bias": (out,)}
        options["mask"] = (torch.rand(rows) < 0.7).to(device)
    # Products of eighths are exact, so rounding takes nothing across the ReLU's kink.
    leaves = [((8 * torch.randn(shape)).round() / 8).to(device, dtype) for shape in shapes.values()]

    def apply(*tensors: Tensor, backend: str) -> Tensor:
        named: dict[str, Any] = dict(zip(shapes, tensors, strict=True))
        return fused_linear(**named, **options, backend=backend)

    return _against_float64(apply, backend, *leaves)


def _pooled(
    batch: int, n: int, width: int, out: int, backend: str, device: str, dtype: torch.dtype
) -> Results:
    torch.manual_seed(0)
    mask = (torch.arange(n) < torch.linspace(n, 0, batch).unsqueeze(1)).to(device)
    # Products of eighths are exact, so rounding changes no winner. The first term breaks ties.
    x, weight, bias = (
        (4 * torch.randn(size)).round() / 8 for size in ((batch, n, width), (out, width), out)
    )
    x[..., 0], weight[:, 0] = torch.arange(n) / 128, 1 / 128
    leaves = (tensor.to(device, dtype) for tensor in (x, weight, bias))
    return _against_float64(functools.partial(pooled_linear, mask=mask), backend, *leaves)


def _pooled_passes(backend: str, device: str, dtype: torch.dtype) -> Results:
    torch.manual_seed(0)
    sizes = (3, 2, 70, 30), (2, 70, 30), (30, 30), (30,), (30,), (30,), (50, 30), (50,)
    tensors, mask = [torch.randn(x).to(device) / 4 for x in sizes], torch.rand(2, 70) < 0.7
    tensors[0][1, :, ::2] = tensors[0][0, :, ::2]

    def run(chosen: str, kind: torch.dtype) -> list[Tensor]:
        problem = PassesToPool._make([*(x.to(kind) for x in tensors), mask.to(device), 1e-5])
        return list(pooled_passes(problem, chosen))

    return run(backend, dtype), run("reference", FP64)


def _summary(backend: str, device: str, dtype: torch.dtype) -> Results:
    torch.manual_seed(0)
    leaves = (torch.rand(3, 70, width).to(device, dtype) for width in (30, 30, 50))
    return _against_float64(functools.partial(pass_summary, mask=None), backend, *leaves)


def _scores(part: slice, backend: str, device: str, dtype: torch.dtype) -> Results:
    """Of the state after one batch and after three, and the scores of the last."""
    torch.manual_seed(0)
    batches, mask = torch.randn(3, 90, 9, 20).to(device), (torch.rand(90, 9) < 0.7).to(device)

    def run(chosen: str, kind: torch.dtype) -> list[Tensor]:
        state, states = torch.zeros(state_size(20), dtype=kind, device=device), []
        for x in batches:
            batch = Batch(state, x, mask, x[:, 0, 0].exp(), x[..., 0].exp())
            observe(batch, backend=chosen)
            states.append(state.clone())
        return [states[0], states[2], *distance_scores(batch, chosen)][part]

    return run(backend, dtype), run("reference", FP64)


def _orders(kind: str, n: int, backend: str, device: str, dtype: torch.dtype) -> Results:
    """Against the reference on the CPU, since stored models must give one result everywhere."""
    torch.manual_seed(0)
    mask, saved, logits = torch.rand(3, n) < 0.7, torch.randint(256, (4,)), torch.randn(3, 20, 20)
    key, slots = draw_key(mask.device), logits[:, 0].argsort()

    def draw(chosen: str, at: str) -> list[Tensor]:
        rest = n, mask.to(at), chosen
        if kind == "slots":
            return list(repeated_orders(slots.to(at), *rest))
        if kind == "matched":
            return list(matched_orders(logits.to(at, dtype), saved.to(at, dtype), *rest))
        source = key.to(at) if kind == "fresh" else saved.to(at, dtype)
        return list(jittered_orders(source, 3, 1.5, *rest))

    pairs = zip(draw(backend, device), draw("reference", "cpu"), strict=True)
    wrong = [ours.cpu() != exact for ours, exact in pairs]
    return wrong, [torch.zeros_like(x) for x in wrong]


def _case(
    name: str, dtypes: tuple[torch.dtype, ...], results: Callable[..., Results],
    *args: Any, **options: Any,
) -> Case:  # fmt: skip
    return Case(name, dtypes, functools.partial(results, *args, **options))


_ALL = (FP32, BF16, FP16)
CASES = {
    "permuted_attention": [
        _case("n=100, padding, variance", _ALL, _attention, (3, 2, 100, 32),
              mask="padding", reduce="mean_var"),
        _case("n=65, causal, dropout, relaxed", (FP32,), _attention, (2, 2, 65, 24),
              is_causal=True, dropout_p=0.2, block=16),
        _case("n=40, mask of pairs, every pass", (FP16,), _attention, (1, 2, 40, 16),
              mask="pairs", reduce="none"),
        _case("n=1040, local orders, variance", (FP32, BF16), _attention, (1, 1, 1040, 64),
              spread=0.5, reduce="mean_var"),
        _case("n=1040, uniform orders that cancel", (FP32,), _attention, (1, 1, 1040, 64),
              cancels=True, reduce="mean_var"),
        _case("n=1030, uniform orders, padding", (BF16,), _attention, (3, 1, 1030, 16),
              mask="padding"),
        _case("n=1030, uniform, causal, dropout", (FP32,), _attention, (1, 1, 1030, 16),
              is_causal=True, dropout_p=0.2),
    ],
    "sinkhorn": [
        _case("n=7, sizes", (FP32,), _sinkhorn, sinkhorn, 9, 7, ragged=True),
        _case("n=128, tau=0.1, forbidden pairs", (FP32,), _sinkhorn, sinkhorn, 2, 128,
              tau=0.1, forbidden=0.3),
        _case("n=200", (FP32,), _sinkhorn, sinkhorn, 2, 200, n_iters=5),
    ],
    "gumbel_sinkhorn": [
        _case("n=64, 3 samples", _ALL, _sinkhorn, gumbel_sinkhorn, 2, 64, n_samples=3),
        _case("n=64, 3 hard samples", (FP32, BF16), _sinkhorn, gumbel_sinkhorn, 2, 64,
              n_samples=3, hard=True),
        _case("n=300", (FP32,), _sinkhorn, gumbel_sinkhorn, 1, 300, n_iters=5),
    ],
    "linear_assignment": [
        _case("9000 of 4 x 4", (FP32,), _assignment, 9000, 4, 4),
        _case("70 x 70", (FP32, FP64), _assignment, 3, 70, 70),
        _case("20 x 1600", (FP32,), _assignment, 2, 20, 1600),
    ],
    "fused_linear": [
        _case("128 to 200, ReLU", (FP32,), _linear, 50, 128, 200, relu=True),
        _case("300 to 70, dropout, norm, mask", (FP32,), _linear, 400, 300, 70,
              norm=True, input_dropout_p=0.1, dropout_p=0.2)._replace(unlike=("pytorch",)),
        _case("40 to 70, norm, mask", (FP32,), _linear, 30, 40, 70, norm=True),
    ],
    "pooled_linear": [
        _case("n=200, 30 to 70, padding", (FP32,), _pooled, 4, 200, 30, 70),
        _case("n=5, 300 to 600, padding", (FP32,), _pooled, 30, 5, 300, 600),
    ],
    "pooled_passes": [_case("3 passes, some equal, padding", (FP32,), _pooled_passes)],
    "pass_summary": [_case("n=70", (FP32,), _summary)],
    "batch_moments": [_case("one padded batch", (FP32,), _scores, slice(0, 1))],
    "merged_moments": [_case("three padded batches", (FP32,), _scores, slice(1, 2))],
    "distance_scores": [_case("after three batches", (FP32,), _scores, slice(2, None))],
    "draw_orders": [
        _case(f"n=70, {kind}", (FP32,), _orders, kind, 70)
        for kind in ("fresh", "fixed", "slots", "matched")
    ],
}  # fmt: skip
