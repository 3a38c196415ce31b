"""What has changed between two reports by more than their spreads."""

from collections.abc import Iterator
from typing import NamedTuple

from bayes_kernels._tools.bench import reports, tables
from bayes_kernels._tools.bench.reports import RATIO, TIME, Report, Result, Timing


class Pair(NamedTuple):
    """One figure in both runs."""

    title: str
    figure: str
    old: Timing
    new: Timing

    def noise(self) -> float | None:
        """The sum of the spreads. One that is missing is taken to equal the other."""
        spreads = (reports.spread(timing, self.figure) for timing in (self.old, self.new))
        known = [spread for spread in spreads if spread is not None]
        return known[0] + known[-1] if known else None

    def is_steady(self) -> bool:
        noise = self.noise()
        return noise is not None and abs(self.new[self.figure] - self.old[self.figure]) <= noise

    def cells(self) -> list[str]:
        change = self.new[self.figure] / self.old[self.figure] - 1
        word = "no spread" if self.noise() is None else "slower" if change > 0 else "faster"
        old, new = (tables.figure(timing, self.figure) for timing in (self.old, self.new))
        return [self.title, old, "->", new, f"{change:+.1%}", word]


def changes(old: Report, new: Report) -> str:
    before, after = _by_label(old, new), _by_label(new, old)
    place = old["machine"].get("GPU") or old["machine"].get("CPU")
    lines = [f"Compared with {tables.origin(old)}, on {place}", *_other_conditions(old, new)]
    pairs: list[Pair] = []
    for label in (label for label in after if label in before):
        own = list(_pairs(before[label], after[label]))
        rows = tables.aligned([pair.cells() for pair in own if not pair.is_steady()], left=1)
        if found := [*rows, *_remarks(before[label], after[label])]:
            lines += ["", label, *found]
        pairs += own
    for side, one, other in (("the old report", before, after), ("this run", after, before)):
        if alone := [f"  {label}" for label in one if label not in other]:
            lines += ["", f"Only in {side}:", *alone]
    return "\n".join([*lines, "", _tally(pairs)])


def _by_label(report: Report, other: Report) -> dict[str, Result]:
    return dict(zip(reports.labels(report["cases"], other["cases"]), report["cases"], strict=True))


def _other_conditions(old: Report, new: Report) -> Iterator[str]:
    for part, verb in (("machine", "differs"), ("settings", "differ")):
        values = {x: (old[part].get(x), new[part].get(x)) for x in old[part] | new[part]}
        found = [
            f"{name} {'unset' if was is None else was} -> {'unset' if now is None else now}"
            for name, (was, now) in values.items()
            if was != now
        ]
        if found:
            yield f"The {part} {verb}: {'; '.join(found)}"


def _pairs(old: Result, new: Result) -> Iterator[Pair]:
    if "timings" in old and "timings" in new:
        yield Pair("ours, ms", TIME, old["timings"][0], new["timings"][0])
        before = _baselines(old)
        for name, timing in _baselines(new).items():
            if name in before:
                yield Pair(f"ours over {name}", RATIO, before[name], timing)


def _baselines(result: Result) -> dict[str, Timing]:
    return {timing["name"]: timing for timing in result["timings"][1:]}


def _remarks(old: Result, new: Result) -> Iterator[str]:
    sides = (("the old report", old, new), ("this run", new, old))
    if failed := [side for side, result, _ in sides if "timings" not in result]:
        yield f"  failed in {' and in '.join(failed)}"
        return
    if old["backend"] != new["backend"]:
        yield f"  backend {old['backend']} -> {new['backend']}"
    for side, one, other in sides:
        if alone := [name for name in _baselines(one) if name not in _baselines(other)]:
            yield f"  baselines only in {side}: {'; '.join(alone)}"


def _tally(pairs: list[Pair]) -> str:
    if not pairs:
        return "The two runs have no figure in common."
    judged = [pair for pair in pairs if pair.noise() is not None]
    moved = sum(not pair.is_steady() for pair in judged)
    text = f"{moved} of {len(judged)} figures changed by more than their spread."
    if any(reports.spread(pair.old, pair.figure) is None for pair in judged):
        text += " Where the old report has no spread, this run's stands in."
    if unjudged := len(pairs) - len(judged):
        text += f" {unjudged} more have no spread in either run."
    return text
