"""Reads and writes the tasks of a config."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from bayesian_transformer._common import validate
from bayesian_transformer.hf._tasks.kinds import KINDS, Labels, Number, OneClass, Task
from bayesian_transformer.hf._tasks.tasks import IMPLIED_NAME, Tasks


def read_entries(entries: Any) -> Tasks:
    if not isinstance(entries, list | tuple):
        raise TypeError(f"tasks is {entries!r}; expected a list of dicts")
    if not entries:
        raise ValueError(f"tasks is {entries!r}; expected one task or more")
    each = [_read_entry(entry) for entry in entries]
    _refuse_repeats("tasks", [task.name for task in each])
    return Tasks(each, named=True)


def read_config(config: Any) -> Tasks:
    """Without `tasks`, the one task that transformers' own keys describe."""
    if config.tasks is not None:
        tasks = read_entries(config.tasks)
        if tasks.width != config.num_labels:
            raise ValueError(
                f"num_labels is {config.num_labels}; expected the {tasks.width} logits of the "
                "config's tasks. Use for_tasks to give a model other tasks."
            )
        return tasks
    labels = tuple(name for _, name in sorted(config.id2label.items()))
    if config.problem_type == Labels.problem_type:
        return Tasks([Labels(IMPLIED_NAME, labels)])
    return Tasks([Number(IMPLIED_NAME, ()) if len(labels) == 1 else OneClass(IMPLIED_NAME, labels)])


def refuse_several_numbers(config: Any) -> None:
    if config.tasks is None and config.problem_type == "regression" and config.num_labels != 1:
        raise ValueError(
            f"problem_type is 'regression' and num_labels is {config.num_labels}; expected 1. "
            "Several numbers need a task each: see for_tasks."
        )


def config_keys(tasks: Tasks) -> dict[str, Any]:
    """With those of transformers, which size the head and tell `pipeline` how to read it."""
    names = [
        f"{task.name}: {label}" if len(tasks) > 1 and task.labels else label
        for task in tasks
        for label in task.labels or (task.name,)
    ]
    return {
        "tasks": [task.entry() for task in tasks],
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        # No one function suits the logits of several tasks, and this type applies none.
        "problem_type": "regression" if len(tasks) > 1 else tasks[0].problem_type,
    }


def _read_entry(entry: Any) -> Task:
    if not isinstance(entry, Mapping):
        raise TypeError(f"tasks holds {entry!r}; expected a dict with name, kind and labels")
    name, kind, labels = entry.get("name"), entry.get("kind"), entry.get("labels", ())
    if not isinstance(name, str):
        raise TypeError(f"a task's name is {name!r}; expected a string")
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(f"task {name!r} has the kind {kind!r}; expected one of {', '.join(KINDS)}")
    if not isinstance(labels, list | tuple) or not all(isinstance(x, str) for x in labels):
        raise TypeError(f"task {name!r} has the labels {labels!r}; expected a list of strings")
    task = KINDS[kind](name, tuple(labels))
    known = task.entry().keys()
    for key in entry.keys() - known:
        raise ValueError(f"task {name!r} has the key {key!r}; expected {', '.join(known)}")
    if len(labels) < task.fewest_labels or (labels and isinstance(task, Number)):
        expected = f"{task.fewest_labels} or more" if task.fewest_labels else "none for a number"
        raise ValueError(f"task {name!r} has {len(labels)} labels; expected {expected}")
    _refuse_repeats(f"task {name!r}", list(labels))
    most = sys.float_info.max
    return dataclasses.replace(
        task,
        centre=validate.number(f"the centre of {name!r}", entry.get("centre", 0), -most, most),
        scale=validate.positive(f"the scale of {name!r}", entry.get("scale", 1)),
    )


def _refuse_repeats(owner: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{owner} has {name!r} {count} times; expected distinct names")
