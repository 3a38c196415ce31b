"""Results as text."""

from collections.abc import Sequence
from typing import Any

from bayes_kernels._tools.bench import reports, roofline
from bayes_kernels._tools.bench.reports import RATIO, TIME, Report, Result, Timing


def heading(report: Report) -> str:
    limits = ", ".join(roofline.describe(*rate) for rate in report["limits_per_second"].items())
    limits = limits or "no roofline: it covers only the compiled CPU kernels"
    return f"{conditions(report)}\n{limits}"


def conditions(report: Report) -> str:
    facts = (
        ", ".join(f"{name} {x}" for name, x in report[part].items() if x is not None)
        for part in ("machine", "settings")
    )
    return "\n".join([origin(report), *facts])


def origin(report: Report) -> str:
    version = report["package_version"] or "of unknown version"
    return f"bayes-kernels {version}, {report['date'] or 'undated'}"


def processor(machine: dict[str, Any], result: Result) -> str:
    if machine["GPU"]:
        return machine["GPU"]
    threads = f"{result['threads']} thread{'s' * (result['threads'] > 1)}"
    return ", ".join(filter(None, [machine["CPU"], machine["instruction set"], threads]))


def figure(timing: Timing, name: str) -> str:
    spread = reports.spread(timing, name)
    return f"{timing[name]:.3f}" + ("" if spread is None else f" ±{spread:.3f}")


def share(result: Result) -> str:
    found = result.get("roofline")
    if not found:
        return ""
    return f"{found['share']:.0%} of {roofline.describe(found['limit'], found['per_second'])}"


def block(result: Result, machine: dict[str, Any]) -> str:
    """One case, as it ends."""
    if "parity_failure" in result:
        return f"  PARITY FAILED, so not timed: {result['parity_failure']}"
    if "error" in result:
        return f"  FAILED: {result['error']}"
    notes = {"backend": result["backend"], "parity error": f"{result['parity_error']:.1e}"}
    notes |= result["notes"]
    lines = ["; ".join(f"{name}: {x}" for name, x in notes.items())]
    for at, row in enumerate(result["timings"]):
        peak = "n/a" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:.1f} MB"
        remark = _verdict(row) if at else _standing(result, machine)
        lines.append(f"{row['name']:<26}{figure(row, TIME):>18} ms{peak:>11}   {remark}")
    return "\n".join(f"  {line}" for line in lines)


def _standing(result: Result, machine: dict[str, Any]) -> str:
    place, found = f"on {processor(machine, result)}", result.get("roofline")
    if not found:
        return place
    limit = roofline.describe(found["limit"], found["per_second"])
    return f"{place}: {found['share']:.0%} of its limit ({limit})"


def _verdict(row: Timing) -> str:
    faster = f" ({1 / row[RATIO]:.1f}x faster)" if row[RATIO] < 1 else ""
    return f"ours takes {figure(row, RATIO)} of its time{faster}"


def summary(report: Report) -> str:
    """In Markdown, to paste into a report."""
    if not report["cases"]:
        return "Those suites have no case for these sizes and this device."
    rows = []
    for label, result in zip(reports.labels(report["cases"]), report["cases"], strict=True):
        if "timings" not in result:
            rows.append([label, "failed", *[""] * 5])
            continue
        ours, *others = result["timings"]
        baselines = [[x["name"], figure(x, TIME), figure(x, RATIO)] for x in others]
        first, *rest = baselines or [["", "", ""]]
        place = processor(report["machine"], result)
        rows.append([label, figure(ours, TIME), *first, place, share(result)])
        rows += [["", "", *cells, "", ""] for cells in rest]
    header = ["Case", "Ours, ms", "Baseline", "Its ms", "Ours over it", "On", "Share of its peak"]
    lines = [header, ["---", "---:", "---", "---:", "---:", "---", "---"], *rows]
    return "\n".join([conditions(report), "", *(f"| {' | '.join(line)} |" for line in lines)])


def aligned(rows: Sequence[Sequence[str]], left: int = 0) -> list[str]:
    """Columns for a terminal: the first `left` of them flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "".join(
            f"  {cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
