"""One task's part of what `predict` returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from bayesian_transformer._common import validate
from bayesian_transformer.calibration import TemperatureScaler
from bayesian_transformer.hf._predict.review import Rule
from bayesian_transformer.hf._tasks.kinds import Number, Task


def answers(
    task: Task,
    scaler: TemperatureScaler,
    rule: Rule | None,
    scored: Mapping[str, Tensor],
    blank: Tensor,
    real: Tensor | None,
) -> dict[str, Any]:
    """`real` marks the tokens to answer for, if each gets a class."""
    like, out = scored["pass_logits"], task.predicted(task.passes(scored), scaler)
    # fp32 would round a price or a date.
    dtype = validate.widest(like) if isinstance(task, Number) else like.dtype
    parts = {name: x if real is None else x * real for name, x in out.pop("uncertainty").items()}
    if rule and rule.interval:
        out["low"], out["high"] = rule.interval.interval(out["value"], parts["total"])
    out = {name: x.to(like.device, dtype) for name, x in out.items()}
    out["uncertainty"] = {name: x.to(like.device, dtype) for name, x in parts.items()}
    if rule:
        doubtful = rule.threshold.needs_review(out["uncertainty"]["total"])
        out["needs_review"] = doubtful | blank if real is None else doubtful & real.to(like.device)
    return out
