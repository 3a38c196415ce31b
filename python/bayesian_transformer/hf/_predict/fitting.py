"""Fits one task's temperature, review threshold and interval to held-out rows."""

import math
import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

from bayesian_transformer.calibration import (
    IntervalRule,
    ReviewThreshold,
    TemperatureScaler,
    _checks,
    fit_intervals,
    review_threshold,
)
from bayesian_transformer.calibration._intervals import fewest_rows
from bayesian_transformer.calibration._temperature import fit_to_passes
from bayesian_transformer.hf._predict.review import Rule
from bayesian_transformer.hf._tasks.kinds import Choice, Number, Task

_REVIEW_ALL = ReviewThreshold(-math.inf, 0.0, 0.0, 0.0)


class Levels(NamedTuple):
    """The arguments of `fit_review_threshold`."""

    max_error_rate: float
    confidence: float
    coverage: float


def fit_temperature(
    task: Task, scaler: TemperatureScaler, scored: Mapping[str, Tensor], table: Tensor
) -> None:
    passes, targets = _labelled(task, scored, table)
    if not len(passes):
        _warn(f"No row has a label for the task {task.name!r}, so it is not calibrated.")
        scaler.temperature.fill_(1)
    elif isinstance(task, Choice):
        fit_to_passes(scaler, *task.as_classes(passes, targets))
    else:  # The mean deviation becomes the mean absolute error.
        deviation = task.predicted(passes, TemperatureScaler())["uncertainty"]["total"].mean()
        error = task.scale * (passes[..., 0].mean(1) - targets[:, 0]).abs().mean()
        factor = (error / deviation).float().item()
        scaler.temperature.fill_(factor if 0 < factor < math.inf else 1)


def fit_rule(
    task: Task,
    scaler: TemperatureScaler,
    scored: Mapping[str, Tensor],
    table: Tensor,
    levels: Levels,
) -> Rule:
    passes, targets = _labelled(task, scored, table)
    endless = IntervalRule(math.inf, 1.0, levels.coverage)
    if not len(passes):
        _warn(f"No row has a label for the task {task.name!r}, so everything goes to review.")
        return Rule(_REVIEW_ALL, endless if isinstance(task, Number) else None)
    out = task.predicted(passes, scaler)
    total = out["uncertainty"]["total"]
    if isinstance(task, Choice):
        # Rounded as `predict` returns them, so that a tie with the threshold stays one.
        probs, total = (x.to(scored["pass_logits"].dtype) for x in (out["probs"], total))
        errors, rate = task.errors(probs, targets), levels.max_error_rate
        return Rule(review_threshold(total, errors, rate, confidence=levels.confidence), None)
    assert isinstance(task, Number)
    values, interval = task.in_units(targets[:, 0]), endless
    if len(passes) >= (fewest := fewest_rows(levels.coverage)):
        interval = fit_intervals(out["value"], values, total, levels.coverage)
    else:
        _warn(
            f"The task {task.name!r} has {len(passes)} labelled rows, and a coverage of "
            f"{levels.coverage} takes {fewest}, so its intervals are infinite."
        )
    low, high = interval.interval(out["value"], total)
    return Rule(_most_doubtful(total, (values < low) | (values > high), levels), interval)


def _most_doubtful(total: Tensor, missed: Tensor, levels: Levels) -> ReviewThreshold:
    """Sends `max_error_rate` of the rows to review. That bounds no error, so the bound is 1."""
    kept = math.ceil(len(total) * (1 - Fraction(str(levels.max_error_rate))))
    highest = total.kthvalue(kept).values.item()
    answered = total <= highest
    shares = (x.double().mean().item() for x in (answered, missed[answered]))
    return ReviewThreshold(math.nextafter(highest, math.inf), next(shares), next(shares), 1.0)


def _labelled(task: Task, scored: Mapping[str, Tensor], table: Tensor) -> tuple[Tensor, Tensor]:
    targets, known = task.targets(table)
    passes = task.passes(scored)[known]
    _checks.check_finite("logits", passes)
    return passes, targets[known]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
