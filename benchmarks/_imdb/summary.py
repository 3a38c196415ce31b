"""Means, intervals and paired tests over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks._imdb.study import Outcome

Interval = dict[str, Any]  # mean, low and high; the last two are None for one value


def interval(values: Sequence[float]) -> Interval:
    """Student's 95% interval for the mean."""
    from scipy import stats

    mean = statistics.fmean(values)
    if len(values) < 2:
        return {"mean": mean, "low": None, "high": None}
    half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return {"mean": mean, "low": mean - half, "high": mean + half}


def summarise(runs: Sequence[Mapping[str, float | None]]) -> dict[str, Interval]:
    """An interval for each figure that every run has."""
    columns = {key: [x for run in runs if (x := run.get(key)) is not None] for key in runs[0]}
    return {key: interval(values) for key, values in columns.items() if len(values) == len(runs)}


def paired(ours: Sequence[float], theirs: Sequence[float]) -> Interval:
    """The difference seed by seed, and a t-test of it. One value of `theirs` serves every seed."""
    from scipy import stats

    others = list(theirs) * len(ours) if len(theirs) == 1 else theirs
    differences = [a - b for a, b in zip(ours, others, strict=True)]
    varies = max(differences) - min(differences) > 1e-12
    p = float(stats.ttest_1samp(differences, 0).pvalue) if varies else None
    return interval(differences) | {"p": p}


def compare(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> dict[str, Any]:
    """Paired over seeds, and for the first seed over test rows (McNemar's exact test)."""
    from scipy import stats

    found: dict[str, Any] = {}
    ours = ours if len(theirs) == 1 else ours[: len(theirs)]
    for key in ("accuracy", "nll", "error_auroc", "alone_accuracy"):
        a, b = ([x for o in row if (x := o.figures.get(key)) is not None] for row in (ours, theirs))
        if (len(a), len(b)) == (len(ours), len(theirs)):
            found[key] = paired(a, b)
    wrong, other = ours[0].test.errors, theirs[0].test.errors
    only_ours, differing = int((wrong & ~other).sum()), int((wrong ^ other).sum())
    found["mcnemar_p"] = float(stats.binomtest(only_ours, differing).pvalue) if differing else 1.0
    return found
