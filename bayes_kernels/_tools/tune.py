"""The `tune` command: times each Triton kernel's candidates, and stores the card's winners."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bayes_kernels import gumbel_sinkhorn, linear_assignment
from bayes_kernels._private import Batch, distance_scores, observe, state_size
from bayes_kernels._runtime import cards, proofs, triton, tuning
from bayes_kernels._runtime.tuning import Key, Tiles
from bayes_kernels._tools import options
from bayes_kernels._tools.bench import graphs, measure
from bayes_kernels._tools.bench.case import tolerance
from bayes_kernels._tools.parity import ops, shapes
from bayes_kernels._tools.parity.case import FP32, Case, Comparison, Shape, case, full_precision

_USUAL_SHAPE = (32, 12, 512, 64)
_SAMPLES, _MATRICES = (40, 64), ((40, 64), (208, 300))
_PLANS = (16, 4096, 256)
_LEAST_GAIN = 0.01  # of a job's time; less may be noise
Choice = dict[Key, Tiles]
# The work's time with the second choice, over its time with the first.
Timer = Callable[[Comparison, Choice, Choice], float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda")
    default = " ".join(map(str, _USUAL_SHAPE))
    options.add_shapes(parser, f"a layer to tune for; repeatable (default: {default})")


def run(args: argparse.Namespace) -> int:
    options.check_device(args.device)
    options.check_shapes(args)
    if args.device == "cpu" or triton.is_interpreted():
        raise ValueError("tune times Triton's kernels; expected a GPU, and no TRITON_INTERPRET")
    if reason := triton.why_missing():
        raise ValueError(reason)
    dtype, failed, chosen = getattr(torch, args.dtype), False, Choice()
    with torch.cuda.device(args.device), proofs.waived(), full_precision():
        path = cards.path(torch.cuda.current_device())
        cards.update(path, "tiles", {})  # an unwritable cache fails now, not after the work
        for job in _jobs(args.shape or [_USUAL_SHAPE], dtype, args.passes, args.radius):
            print(f"\n{job.name}", flush=True)
            torch.manual_seed(0)
            work = job.prepare("triton", args.device, job.dtypes[0])
            winners = search(work, tolerance(job.dtypes[0]), chosen, _timer(args.device))
            failed |= winners is None
            chosen |= winners or {}
            cards.update(path, "tiles", {str(key): x._asdict() for key, x in chosen.items()})
    tuning.stored.cache_clear()
    print(f"\nThe winners are in {path}. Delete it to go back to the defaults.")
    return int(failed)


def search(work: Comparison, limit: float, settled: Choice, timer: Timer) -> Choice | None:
    """The best tiles of each kernel that the work launches and that is not `settled`.

    It changes one field at a time, and keeps what is faster. None if the defaults are wrong.
    """
    with tuning.trial(settled) as first:
        if why := _objection(work, limit):
            print(f"  NOT TUNED: with the defaults, {why}", flush=True)
            return None
    best = first.used
    for key in [key for key in best if key not in settled]:
        for field, values in key.choices().items():
            for value in (x for x in values if x != getattr(best[key], field)):
                rival = best | {key: best[key]._replace(**{field: value})}
                with tuning.trial(rival):
                    why = _objection(work, limit)
                ratio = 1.0 if why else timer(work, best, rival)
                verdict = f"skipped: {why}" if why else f"{ratio:.3f}x the time"
                print(f"  {key}, {field} {value}: {verdict}", flush=True)
                best = rival if ratio < 1 - _LEAST_GAIN else best
        print(f"  {key} takes {best[key]}", flush=True)
    return best


def _objection(work: Comparison, limit: float) -> str | None:
    try:
        error = work.error()
    except Exception as fault:  # too large for the card, or refused by the compiler
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # raises if the fault has spoiled the context
        return f"{type(fault).__name__}: {' '.join(str(fault).split())[:100]}"
    return None if error <= limit else f"a result is off by {error:.2g}"


def _timer(device: str) -> Timer:
    def ratio(work: Comparison, *choices: Choice) -> float:
        replays = {}
        for name, choice in zip(("best", "rival"), choices, strict=True):
            with tuning.trial(choice):  # A graph leaves out the launches' time, which is the same.
                replays[name] = graphs.graphed(work.run, device)
        times = measure.interleaved(replays, device, 0.3)
        return statistics.median(b / a for a, b in zip(*times.values(), strict=True))

    return ratio


def _jobs(wanted: list[Shape], dtype: torch.dtype, passes: int, radius: int) -> Iterator[Case]:
    """A kernel is tuned on the first job that launches it."""
    for batch, heads, n, d in wanted:
        yield from reversed(shapes.cases((batch, heads, n, d), dtype, passes, radius))
        width = heads * d
        steps: Any = {"norm": True, "input_dropout_p": 0.1, "dropout_p": 0.1}
        yield case(
            f"fused_linear to {width}", (dtype,), ops.linear, batch * n, width, width, **steps
        )
        yield case(f"pass_summary of {width}", (FP32,), ops.summary, batch, n, width, 4 * width)
        yield case(f"distance_scores of {width}", (dtype,), _distances, batch, n, width)
    yield case("gumbel_sinkhorn", (FP32,), ops.samples, gumbel_sinkhorn, *_SAMPLES)
    yield case("sinkhorn with given sums", (FP32,), ops.plans, *_PLANS, n_iters=5)
    for count, n in _MATRICES:
        yield case(f"linear_assignment, {count} x n={n}", (FP32,), _matchings, count, n)


def _distances(
    batch: int, n: int, d: int, backend: str, device: str, dtype: torch.dtype
) -> Comparison:
    tokens = torch.randn(batch, n, d, device=device, dtype=dtype)
    given = Batch(torch.zeros(state_size(d), device=device), tokens, None, None, None)
    for _ in range(8):
        observe(given._replace(tokens=torch.randn_like(tokens)), backend="reference")
    exact = distance_scores(given._replace(state=given.state.double()), "reference")
    return Comparison(lambda: list(distance_scores(given, backend)), list(exact))


def _matchings(count: int, n: int, backend: str, device: str, dtype: torch.dtype) -> Comparison:
    cost = torch.randn(count, n, n, device=device, dtype=dtype)
    best = linear_assignment(cost, backend="reference")
    return Comparison(lambda: [linear_assignment(cost, check=False, backend=backend)], [best])
