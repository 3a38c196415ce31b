"""A sweep as a picture, with a panel for each curve. Importing this needs matplotlib."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from bayes_kernels._runtime.files import atomic_path
from bayes_kernels._tools.bench import reports, tables
from bayes_kernels._tools.bench.reports import TIME, Report
from bayes_kernels._tools.bench.sweep import Curve

_COLUMNS = 3


def draw(curves: Sequence[Curve], report: Report, path: Path) -> None:
    columns = min(len(curves), _COLUMNS)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(5.5 * columns, 4.2 * rows + 0.8), layout="constrained")
    for at, curve in enumerate(curves, start=1):
        _panel(figure.add_subplot(rows, columns, at), curve, report)
    lines = (textwrap.fill(line, 75 * columns) for line in tables.heading(report).splitlines())
    figure.suptitle("\n".join(lines), fontsize="small")
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)


def _panel(axes: Axes, curve: Curve, report: Report) -> None:
    for name, line in curve.lines().items():
        times = [timing[TIME] for timing in line.values()]
        spreads = [reports.spread(timing, TIME) or 0 for timing in line.values()]
        axes.errorbar(list(line), times, spreads, marker="o", capsize=3, label=name)
    timed = curve.timed()
    place = tables.processor(report["machine"], next(iter(timed.values())))
    axes.set_title(f"{textwrap.fill(curve.title, 60)}\non {place}", fontsize="medium")
    # A radius may be 0.
    axes.set(xscale="log" if min(timed) > 0 else "linear", yscale="log", ylabel="Milliseconds")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(_PlainNumbers(minor_thresholds=(2, 0.5)))
    ticks = [_tick(curve, x) for x in timed]
    axes.set_xticks(list(timed), ticks, fontsize="small")
    axes.set_xticks([], minor=True)
    has_shares = any("roofline" in result for result in timed.values())
    axes.set_xlabel(curve.axis + ", and our share of the peak" * has_shares)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _tick(curve: Curve, x: int) -> str:
    result = curve.points[x]
    lines = [str(x), f"B={result['sizes']['batch']}"] if curve.axis == "n" else [str(x)]
    if found := result.get("roofline"):
        lines.append(f"{found['share']:.0%} {found['limit'].split()[0]}")
    return "\n".join(lines)


class _PlainNumbers(LogFormatter):
    """Labels the ticks that matplotlib would, without powers of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""
