"""The ops' parity cases: few, but with a case for each kernel's every path."""

import functools
import math
from collections.abc import Callable
from typing import Any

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
    learned_orders,
    matched_orders,
    observe,
    pass_summary,
    pooled_linear,
    pooled_passes,
    repeated_orders,
    state_size,
)
from bayes_kernels._tools.parity.case import (
    BF16,
    FP16,
    FP32,
    FP64,
    Comparison,
    against_float64,
    case,
)
from bayes_kernels._tools.parity.shapes import pooled_attention


def _attention(
    shape: tuple[int, int, int, int], backend: str, device: str, dtype: torch.dtype, *,
    spread: float = 1e6, mask: str | None = None, block: int = 0, cancels: bool = False,
    **options: Any,
) -> Comparison:  # fmt: skip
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

    return against_float64(attend, backend, *leaves)


def _plant_cancellation(query: Tensor, key: Tensor, slots: Tensor, bias: Tensor) -> None:
    """A few queries look only at the token in the next slot, which the bias then takes away."""
    tokens = slots.argsort()
    query[:, :, tokens[:-1:300]] = 4 * key[:, :, tokens[1::300]]
    bias[:, bias.shape[1] // 2 + 1] = -30


def samples(
    op: Callable[..., Tensor], count: int, n: int, backend: str, device: str, dtype: torch.dtype, *,
    forbidden: float = 0.0, ragged: bool = False, **options: Any,
) -> Comparison:  # fmt: skip
    scores = 2 * torch.randn(count, n, n)
    scores[(torch.rand_like(scores) < forbidden) & ~torch.eye(n, dtype=torch.bool)] = -math.inf
    if ragged:
        options["sizes"] = torch.linspace(0, n, count).long().to(device)
    return against_float64(functools.partial(op, **options), backend, scores.to(device, dtype))


def _blocks(count: int, r: int, c: int) -> tuple[Tensor, Tensor]:
    """From the whole matrix down to one row."""
    return torch.linspace(r, 1, count).long(), torch.linspace(c, c // 2, count).long()


def plans(
    count: int, r: int, c: int, backend: str, device: str, dtype: torch.dtype, **options: Any
) -> Comparison:
    """Ragged blocks with given sums, some of which are 0."""
    sizes, sums = _blocks(count, r, c), []
    for size, n in zip(sizes, (r, c), strict=True):
        x = (torch.rand(count, n) + 0.1) * (torch.arange(n) < size.unsqueeze(1))
        x[:, 2::7] = 0
        sums.append((c * x / x.sum(1, keepdim=True)).to(device))
    options |= {"sizes": tuple(x.to(device) for x in sizes), "return_error": True}

    def solve(scores: Tensor, a: Tensor, b: Tensor, backend: str) -> Tensor:
        plan, error = sinkhorn(scores, row_sums=a, col_sums=b, **options, backend=backend)
        return plan.masked_fill(plan == -math.inf, 0) + error.to(plan.dtype)[:, None, None]

    return against_float64(solve, backend, 2 * torch.randn(count, r, c).to(device, dtype), *sums)


def _ragged_samples(
    count: int, r: int, c: int, backend: str, device: str, dtype: torch.dtype, **options: Any
) -> Comparison:
    rows, columns = (x.to(device) for x in _blocks(count, r, c))
    draw = functools.partial(gumbel_sinkhorn, sizes=(rows, columns), n_samples=2, **options)
    return against_float64(draw, backend, torch.randn(count, r, c).to(device, dtype))


def _assignment(
    count: int, rows: int, columns: int, backend: str, device: str, dtype: torch.dtype
) -> Comparison:
    """Costs are a term for the row, one for the column, and a slack that is 0 on one matching.

    Columns outside it have the highest term, so that it is the only best. All sums are exact.
    """
    best = torch.rand(count, columns).argsort()[:, :rows]
    slack = torch.randint(1, 1000, (count, rows, columns)).scatter(2, best.unsqueeze(2), 0)
    by_column = best.new_zeros(count, columns).scatter(1, best, -torch.randint_like(best, 2000))
    cost = slack + torch.randint(2000, (count, rows, 1)) + by_column.unsqueeze(1)
    cost = cost.to(device, dtype)

    def run() -> list[Tensor]:
        rows_of = linear_assignment(-cost.mT, maximize=True, backend=backend)
        return [linear_assignment(cost, backend=backend), rows_of.cpu().gather(1, best)]

    return Comparison(run, [best, torch.arange(rows).expand_as(best)])


def _blocks_assignment(
    r: int, c: int, gate: float | None, backend: str, device: str, dtype: torch.dtype
) -> Comparison:
    """Whole, empty, tall and wide blocks, amid NaN. As above, each has one best matching.

    Under a gate it leaves a third of the pairs out, and a pair's terms are relative to the gate.
    """
    n = min(r, c)
    sizes = torch.tensor([(r, c), (r, 0), (n, n // 3), (n // 3, n)])
    cost, best = torch.full((len(sizes), r, c), math.nan), torch.full((len(sizes), r), -1)
    for item, shape in enumerate(sizes.tolist()):
        pairs = min(shape) if gate is None else 2 * min(shape) // 3
        rows, columns = (torch.randperm(side)[:pairs] for side in shape)
        block = torch.randint(1, 1000, shape)
        block[rows, columns], best[item, rows] = 0, columns
        block[rows] -= torch.randint(1, 2000, (pairs, 1))
        block[:, columns] -= torch.randint(1, 2000, (pairs,))
        cost[item, : shape[0], : shape[1]] = block + (gate or 0)
    cost, pair = cost.to(device, dtype), (sizes[:, 0].to(device), sizes[:, 1].to(device))
    return Comparison(
        lambda: [linear_assignment(cost, sizes=pair, max_cost=gate, backend=backend)], [best]
    )


def linear(
    rows: int, width: int, out: int, backend: str, device: str, dtype: torch.dtype, *,
    norm: bool = False, first_norm: bool = False, **options: Any,
) -> Comparison:  # fmt: skip
    shapes = {"input": (rows, width), "weight": (out, width), "bias": (out,)}
    if first_norm:
        shapes |= {"input_norm_weight": (width,), "input_norm_bias": (width,)}
    if norm:
        shapes |= {"residual": (rows, out), "norm_weight": (out,), "norm_bias": (out,)}
        options["mask"] = (torch.rand(rows) < 0.7).to(device)
    # Products of eighths are exact, so rounding takes nothing across the ReLU's kink.
    leaves = [((8 * torch.randn(shape)).round() / 8).to(device, dtype) for shape in shapes.values()]

    def apply(*tensors: Tensor, backend: str) -> Tensor:
        named: dict[str, Any] = dict(zip(shapes, tensors, strict=True))
        return fused_linear(**named, **options, backend=backend)

    return against_float64(apply, backend, *leaves)


def _pooled(
    batch: int, n: int, width: int, out: int, backend: str, device: str, dtype: torch.dtype
) -> Comparison:
    mask = (torch.arange(n) < torch.linspace(n, 0, batch).unsqueeze(1)).to(device)
    # Products of eighths are exact, so rounding changes no winner. The first term breaks ties.
    x, weight, bias = (
        (4 * torch.randn(size)).round() / 8 for size in ((batch, n, width), (out, width), out)
    )
    x[..., 0], weight[:, 0] = torch.arange(n) / 128, 1 / 128
    leaves = (tensor.to(device, dtype) for tensor in (x, weight, bias))
    return against_float64(functools.partial(pooled_linear, mask=mask), backend, *leaves)


def _pooled_passes(backend: str, device: str, dtype: torch.dtype) -> Comparison:
    sizes = (3, 2, 70, 30), (2, 70, 30), (30, 30), (30,), (30,), (30,), (50, 30), (50,)
    tensors, mask = [torch.randn(x).to(device) / 4 for x in sizes], torch.rand(2, 70) < 0.7
    tensors[0][1, :, ::2] = tensors[0][0, :, ::2]

    def run(chosen: str, kind: torch.dtype) -> list[Tensor]:
        problem = PassesToPool._make([*(x.to(kind) for x in tensors), mask.to(device), 1e-5])
        return list(pooled_passes(problem, chosen))

    return Comparison(lambda: run(backend, dtype), run("reference", FP64))


def summary(
    batch: int, n: int, d: int, c: int, backend: str, device: str, dtype: torch.dtype
) -> Comparison:
    leaves = [torch.rand(batch, n, width).to(device, dtype) for width in (d, d, c)]
    leaves[2][:, n // 2] += 1  # no tie at the top
    return against_float64(functools.partial(pass_summary, mask=None), backend, *leaves)


def _scores(part: slice, backend: str, device: str, dtype: torch.dtype) -> Comparison:
    """Of the state after one batch and after three, and the scores of the last."""
    batches, mask = torch.randn(3, 90, 9, 20).to(device), (torch.rand(90, 9) < 0.7).to(device)

    def run(chosen: str, kind: torch.dtype) -> list[Tensor]:
        state, states = torch.zeros(state_size(20), dtype=kind, device=device), []
        for x in batches:
            batch = Batch(state, x, mask, x[:, 0, 0].exp(), x[..., 0].exp())
            observe(batch, backend=chosen)
            states.append(state.clone())
        return [states[0], states[2], *distance_scores(batch, chosen)][part]

    return Comparison(lambda: run(backend, dtype), run("reference", FP64))


def _orders(kind: str, n: int, backend: str, device: str, dtype: torch.dtype) -> Comparison:
    """Against the reference on the CPU, since stored models must give one result everywhere."""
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

    return Comparison(lambda: draw(backend, device), draw("reference", "cpu"))


def _learned(n: int, backend: str, device: str, dtype: torch.dtype) -> Comparison:
    key, mask = draw_key(torch.device(device)), (torch.rand(3, n) < 0.7).to(device)
    draw = functools.partial(
        learned_orders, key=key, tau=torch.tensor(0.7).to(device), n=n, mask=mask
    )
    return against_float64(draw, backend, torch.randn(3, 20, 20).to(device, dtype))


_ALL, _HALF_FIRST = (FP32, BF16, FP16), (BF16, FP32)
CASES = {
    "permuted_attention": [
        case("n=300, local orders, padding, relaxed", _HALF_FIRST, _attention, (3, 2, 300, 64),
             spread=0.5, mask="padding", block=64, dropout_p=0.1, proves=True),
        case("n=300, local orders, pooled variance", _HALF_FIRST, pooled_attention,
             (2, 2, 300, 64), proves=True),
        case("n=100, padding, variance", _ALL, _attention, (3, 2, 100, 32),
             mask="padding", reduce="mean_var"),
        case("n=65, causal, dropout, relaxed", (FP32,), _attention, (2, 2, 65, 24),
             is_causal=True, dropout_p=0.2, block=16),
        case("n=40, mask of pairs, every pass", (FP16,), _attention, (1, 2, 40, 16),
             mask="pairs", reduce="none"),
        case("n=1040, local orders, variance", (FP32, BF16), _attention, (1, 1, 1040, 64),
             spread=0.5, reduce="mean_var"),
        case("n=1040, uniform orders that cancel", (FP32,), _attention, (1, 1, 1040, 64),
             cancels=True, reduce="mean_var"),
        case("n=1030, uniform orders, padding", (BF16,), _attention, (3, 1, 1030, 16),
             mask="padding"),
        case("n=1030, uniform, causal, dropout", (FP32,), _attention, (1, 1, 1030, 16),
             is_causal=True, dropout_p=0.2),
    ],
    "sinkhorn": [
        case("n=7, sizes", (FP32,), samples, sinkhorn, 9, 7, ragged=True, proves=True),
        case("n=128, tau=0.1, forbidden pairs", (FP32,), samples, sinkhorn, 2, 128,
             tau=0.1, forbidden=0.3),
        case("n=200", (FP32,), samples, sinkhorn, 2, 200, n_iters=5),
        case("7 x 12, sums, tol", (FP32, BF16), plans, 5, 7, 12, tol=0.01, proves=True),
        case("150 x 90, sums, log", (FP32,), plans, 2, 150, 90, log=True, n_iters=4, proves=True),
        case("2000 x 40, sums, tol", (FP32,), plans, 2, 2000, 40, tol=1e-4, proves=True),
        case("40 x 2000, sums, log, tol", (FP32,), plans, 2, 40, 2000, log=True, tol=0.01),
    ],
    "gumbel_sinkhorn": [
        case("n=64, 3 samples", _ALL, samples, gumbel_sinkhorn, 2, 64, n_samples=3),
        case("n=64, 3 hard samples", (FP32, BF16), samples, gumbel_sinkhorn, 2, 64,
             n_samples=3, hard=True, proves=True),
        case("n=300", (FP32,), samples, gumbel_sinkhorn, 1, 300, n_iters=5),
        case("30 x 20, sizes, hard samples", (FP32, BF16), _ragged_samples, 3, 30, 20, hard=True,
             proves=True),
        case("40 x 2000, sizes", (FP32,), _ragged_samples, 2, 40, 2000, n_iters=5),
    ],
    "linear_assignment": [
        case("70 x 70", (FP32, FP64), _assignment, 3, 70, 70, proves=True),
        case("9000 of 4 x 4", (FP32,), _assignment, 9000, 4, 4),
        case("20 x 1600", (FP32,), _assignment, 2, 20, 1600),
        case("70 x 40, sizes, max_cost", (FP32, FP64), _blocks_assignment, 70, 40, 500.0,
             proves=True),
        case("20 x 1600, sizes", (FP32,), _blocks_assignment, 20, 1600, None),
    ],
    "fused_linear": [
        case("128 to 200, ReLU", _HALF_FIRST, linear, 50, 128, 200, relu=True, proves=True),
        case("300 to 70, dropout, norm, mask", (FP32, BF16), linear, 400, 300, 70, norm=True,
             input_dropout_p=0.1, dropout_p=0.2, unlike=("pytorch",), proves=True),
        case("40 to 70, norm, mask", (FP32,), linear, 30, 40, 70, norm=True),
        case("40 to 70, pre-norm, GELU", _ALL, linear, 30, 40, 70, first_norm=True, gelu=True),
    ],
    "pooled_linear": [
        case("n=200, 30 to 70, padding", (FP32,), _pooled, 4, 200, 30, 70, proves=True),
        case("n=5, 300 to 600, padding", (FP32,), _pooled, 30, 5, 300, 600),
    ],
    "pooled_passes": [case("3 passes, some equal, padding", (FP32,), _pooled_passes)],
    "pass_summary": [case("n=70", (FP32,), summary, 3, 70, 30, 50, proves=True)],
    "batch_moments": [case("one padded batch", (FP32,), _scores, slice(0, 1), proves=True)],
    "merged_moments": [case("three padded batches", (FP32,), _scores, slice(1, 2), proves=True)],
    "distance_scores": [case("after three batches", (FP32,), _scores, slice(2, None), proves=True)],
    "draw_orders": [
        case(f"n=70, {kind}", (FP32,), _orders, kind, 70, proves=True)
        for kind in ("fresh", "fixed", "slots", "matched")
    ],
    "learned_orders": [case("n=70, padding", (FP32,), _learned, 70, proves=True)],
}  # fmt: skip
