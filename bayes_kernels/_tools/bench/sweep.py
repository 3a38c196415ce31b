"""Gathers the results of one work at several sizes into curves, and tabulates them."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from bayes_kernels._tools.bench import tables
from bayes_kernels._tools.bench.case import Case
from bayes_kernels._tools.bench.reports import RATIO, TIME, Result, Timing


class Curve(NamedTuple):
    title: str
    axis: str  # the size that varies
    points: dict[int, Result]  # those that failed too

    def timed(self) -> dict[int, Result]:
        return {x: result for x, result in self.points.items() if "timings" in result}

    def lines(self) -> dict[str, dict[int, Timing]]:
        """Each contender's timings, ours first. A baseline may be missing at some sizes."""
        lines: dict[str, dict[int, Timing]] = collections.defaultdict(dict)
        for x, result in self.timed().items():
            for timing in result["timings"]:
                name = timing["name"]
                lines[re.sub(rf"^{x} ", "k ", name) if self.axis == "passes" else name][x] = timing
        return dict(lines)


def curves(cases: Sequence[Case], results: Sequence[Result], swept: Sequence[str]) -> list[Curve]:
    """A work's axis is the first swept size that it depends on. Other sizes split its curves."""
    works = collections.defaultdict(list)
    for case, result in zip(cases, results, strict=True):
        works[case.title or case.name].append(result)
    found: dict[str, Curve] = {}
    for work, group in works.items():
        varied = [x for x in group[0]["sizes"] if len({one["sizes"][x] for one in group}) > 1]
        axis = next((size for size in swept if size in varied), None)
        if axis is None:
            continue
        # Unless the batch size is swept too, it follows from n.
        along = {axis, "batch"} if axis == "n" and "batch" not in swept else {axis}
        held = [size for size in dict.fromkeys(["batch", "n", *varied]) if size not in along]
        for result in group:
            title = work + "".join(f", {size}={result['sizes'][size]}" for size in held)
            found.setdefault(title, Curve(title, axis, {})).points[result["sizes"][axis]] = result
    return [curve for curve in found.values() if curve.timed()]


def table(curve: Curve, machine: dict[str, Any]) -> str:
    (_, ours), *baselines = curve.lines().items()
    sizes = ["n", "batch"] if curve.axis == "n" else [curve.axis]
    rows = [[*sizes, "ours, ms", *(f"over {name}" for name, _ in baselines), "share of its peak"]]
    for x, result in curve.points.items():
        time = tables.figure(ours[x], TIME) if x in ours else "failed"
        ratios = (tables.figure(line[x], RATIO) if x in line else "-" for _, line in baselines)
        where = (str(result["sizes"][size]) for size in sizes)
        rows.append([*where, time, *ratios, tables.share(result) or "-"])
    place = tables.processor(machine, next(iter(curve.timed().values())))
    return "\n".join([f"{curve.title}, on {place}", *tables.aligned(rows)])
