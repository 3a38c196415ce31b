"""Gives a model other tasks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from bayesian_transformer.calibration import _checks
from bayesian_transformer.hf._predict.predictor import Predictor
from bayesian_transformer.hf._tasks.entries import config_keys, read_config, read_entries
from bayesian_transformer.hf._tasks.kinds import Number, Task
from bayesian_transformer.hf._tasks.tasks import Tasks

_Model = TypeVar("_Model")


def for_tasks(model: _Model, tasks: Sequence[Mapping[str, Any]], targets: Any = None) -> _Model:
    """Gives a sequence classifier a head for `tasks`, in place. Make the optimiser afterwards.

    A task that the model has already, with the same name, kind and labels, keeps its weights. The
    encoder and any pairs stay; n-grams, temperatures and thresholds go.

    Args:
        tasks: dicts of `name`, `kind` ("class", "labels" or "number") and `labels` (their names).
        targets: the training labels, whose mean and deviation become each number's `centre` and
            `scale`. Without them a number has those of its dict, those that it had, or 0 and 1.
    """
    if not isinstance(model, Predictor) or model._labels_tokens:
        raise TypeError(
            f"model is a {type(model).__name__}; expected a BayesianTransformerFor"
            "SequenceClassification, or a sequence classifier from convert()"
        )
    model._refuse_adapted("for_tasks")  # type: ignore[operator]
    old = {_identity(task): task for task in read_config(model.config)}
    each = []
    for task, entry in zip(read_entries(tasks), tasks, strict=True):
        was = old.get(_identity(task), task)
        centre, scale = entry.get("centre", was.centre), entry.get("scale", was.scale)
        each.append(dataclasses.replace(task, centre=float(centre), scale=float(scale)))
    new = Tasks(each, named=True)
    if targets is not None:
        new = _scaled_to(new, _checks.doubles("targets", targets))
    with torch.inference_mode(False), torch.no_grad():
        before = model._head()
        head = model._new_head(before.in_features, new).to(model.device, model.dtype)
        for task in new:
            if _identity(task) in old:
                _copy_weights(before, old[_identity(task)], head, task)
        model.config.update(config_keys(new))
        model._set_tasks(new, head.train(model.training))
    return model


def _identity(task: Task) -> tuple[Any, ...]:
    return task.name, task.kind, task.labels


def _scaled_to(tasks: Tasks, targets: torch.Tensor) -> Tasks:
    unscaled = Tasks((dataclasses.replace(x, centre=0.0, scale=1.0) for x in tasks), named=True)
    table, each = unscaled.read_any(targets, len(targets) if targets.dim() else 1), []
    for task in tasks:
        values, known = task.targets(table)
        if isinstance(task, Number) and known.any():
            scale, centre = (x.item() for x in torch.std_mean(values[known], correction=0))
            task = dataclasses.replace(task, centre=centre, scale=scale or 1.0)
        each.append(task)
    return read_entries([task.entry() for task in each])


def _copy_weights(source: Any, was: Task, head: Any, task: Task) -> None:
    head.weight[task.logits] = source.weight[was.logits]
    head.bias[task.logits] = source.bias[was.logits]
    if isinstance(task, Number):
        head.deviation.weight[task.first_deviation] = source.deviation.weight[was.first_deviation]
        head.deviation.bias[task.first_deviation] = source.deviation.bias[was.first_deviation]
