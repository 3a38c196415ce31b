"""The `assignment` suite's ragged and gated cases, against SciPy and lap, all on one thread."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bayes_kernels import linear_assignment
from bayes_kernels._tools.bench.case import Case, Workload, backend_of, parity_error

RAGGED = (96, 50, 900)  # images, most targets, queries
GATED = (64, 100, 120)  # frames, tracks, detections
MAX_COST = 0.7
# Those that take `cost_limit`, each with the dtype that it works in. Only lapx has them all.
_LAP = {
    "lapjv": torch.float64,
    "lapjvx": torch.float64,
    "lapjvx_batch": torch.float64,
    **dict.fromkeys(("lapjvr", "lapjvr_batch", "lapjvh", "lapjvh_batch"), torch.float32),
}


def cases(device: str) -> Iterator[Case]:
    count, most, queries = RAGGED
    for tall in (False, True):
        sides = f"{queries} x (1 to {most})" if tall else f"(1 to {most}) x {queries}"
        prepare = functools.partial(_ragged, device, tall)
        yield Case(f"Ragged assignment, {count} x {sides}", prepare, threads=1)
    name = "Gated assignment, {} x {} x {}".format(*GATED)
    for suffix, costs in (("", _one_less_iou), (", uniform costs", torch.rand)):
        yield Case(name + suffix, functools.partial(_gated, device, costs), threads=1)


def _ragged(device: str, tall: bool) -> Workload:
    count, most, queries = RAGGED
    sizes = torch.randint(1, most + 1, (count,)), torch.full((count,), queries)
    costs = torch.rand(RAGGED)
    if tall:
        costs, sizes = costs.mT.contiguous(), (sizes[1], sizes[0])
    # In the layout and dtype that SciPy wants.
    blocks = [x[:r, :c].numpy().astype("f8", "C") for x, r, c in zip(costs, *sizes, strict=True)]
    work = _workload(costs.to(device), sizes=tuple(x.to(device) for x in sizes))
    work.bytes = sum(x.size for x in blocks) * costs.itemsize
    if optimize := _installed("scipy.optimize", "SciPy", work):
        work.baselines["SciPy in a loop"] = _loop(optimize.linear_sum_assignment, blocks)
    return work


def _gated(device: str, make_costs: Callable[..., Tensor]) -> Workload:
    costs = make_costs(*GATED)
    work = _workload(costs.to(device), max_cost=MAX_COST)
    lap = _installed("lap", "lap", work)
    options = {"extend_cost": True, "cost_limit": MAX_COST, "return_cost": False}
    for name, dtype in _LAP.items():
        solve, given = getattr(lap, name, None), costs.to(dtype).numpy()
        if solve and name.endswith("_batch"):
            work.baselines[f"lap, {name}"] = functools.partial(solve, given, n_threads=1, **options)
        elif solve:
            work.baselines[f"lap, {name} in a loop"] = _loop(solve, list(given), **options)
    return work


def _one_less_iou(frames: int, tracks: int, detections: int) -> Tensor:
    """A crowd of upright boxes. A tenth of the tracks are lost, and other detections are new."""
    centres = torch.rand(frames, tracks + detections, 2)
    halves = torch.tensor([0.02, 0.08]) * (0.5 + torch.rand(frames, tracks + detections, 1))
    boxes = torch.cat([centres - halves, centres + halves], -1)
    moved = boxes + 0.2 * halves.repeat(1, 1, 2) * torch.randn_like(boxes)
    a, b = boxes[:, :tracks, None], moved[:, None, tracks // 10 + torch.randperm(detections)]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(-1)
    areas = sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b))
    return 1 - shared / (areas - shared)


def _workload(costs: Tensor, **options: Any) -> Workload:
    def total(columns: Tensor) -> Tensor:
        pairs = costs.double().gather(2, columns.clamp(min=0).unsqueeze(2)).squeeze(2)
        return (pairs - options.get("max_cost", 0)).where(columns >= 0, 0).sum(1)

    def check() -> float:
        return parity_error([total(ours())], [total(ours(backend="reference"))], costs.dtype)

    ours = functools.partial(linear_assignment, costs, **options)
    return Workload(backend_of("linear_assignment", costs), ours, {}, check, bytes=costs.nbytes)


def _installed(module: str, name: str, work: Workload) -> Any:
    if importlib.util.find_spec(module.partition(".")[0]):
        return importlib.import_module(module)
    work.notes[name] = "not installed, so not timed"
    return None


def _loop(solve: Callable[..., object], items: list[Any], **options: Any) -> Callable[[], object]:
    return lambda: [solve(item, **options) for item in items]
