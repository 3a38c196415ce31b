"""The plots of `evaluate`. They hold no text of the user's."""

import io

import numpy as np
from matplotlib.figure import Figure

from bayesian_transformer._data.tasks import Task
from bayesian_transformer._workflow import metrics
from bayesian_transformer._workflow.answers import Answers

_MOST_POINTS = 2000


def plots(task: Task, found: Answers, targets: np.ndarray) -> bytes:
    """A PNG: calibration, or predicted against true numbers; and risk against coverage."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    wrong = metrics.errors(task, found, targets)
    if task.kind == "number":
        step = -(-len(targets) // _MOST_POINTS)
        left.plot(found.values[::step, 0], targets[::step, 0], ".", alpha=0.4)
        left.axline((targets[0, 0],) * 2, slope=1, linestyle="--", color="grey")
        left.set(xlabel="Predicted", ylabel="True")
    else:
        bins = metrics.reliability(found.confidence(task), wrong)
        confidence, accuracy, rows = (
            np.array([x[key] for x in bins]) for key in ("confidence", "accuracy", "rows")
        )
        left.plot([0, 1], [0, 1], "--", color="grey")
        left.bar(confidence, rows / rows.sum(), 0.04, alpha=0.25)
        left.plot(confidence, accuracy, "o-")
        left.set(xlabel="Confidence", ylabel="Accuracy (points), share of rows (bars)")
    right.plot(*metrics.risk_coverage(found.uncertainty, wrong))
    right.set(xlim=(0, 1.01), xlabel="Share of rows answered", ylabel="Error among them")
    right.grid(alpha=0.3)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
