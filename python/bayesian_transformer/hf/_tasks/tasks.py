"""A model's tasks side by side: their table of labels, and their loss."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesian_transformer._common import validate
from bayesian_transformer._training.losses import poisson_deviance
from bayesian_transformer.calibration import _checks
from bayesian_transformer.hf._tasks.kinds import IGNORED_LABEL, Number, OneClass, Task

IMPLIED_NAME = "label"  # of the task of a config that lists none


class Tasks:
    """A `table` is the labels as `read` returns them: checked, standardised, NaN where missing."""

    def __init__(self, tasks: Iterable[Task], named: bool = False) -> None:
        self.named = named  # whether the config lists them
        self.each: list[Task] = []
        self.numbers: list[Number] = []
        self.width = self.columns = 0  # of the logits, and of the table
        for task in tasks:
            task = dataclasses.replace(
                task,
                first_logit=self.width,
                first_column=self.columns,
                first_deviation=len(self.numbers),
            )
            self.each.append(task)
            self.numbers += [task] if isinstance(task, Number) else []
            self.width, self.columns = task.logits.stop, task.columns.stop
        self.one_class = len(self.each) == 1 and isinstance(self.each[0], OneClass)

    @classmethod
    def of_classes(cls, count: int) -> "Tasks":
        return cls([OneClass(IMPLIED_NAME, tuple(map(str, range(count))))])

    def __len__(self) -> int:
        return len(self.each)

    def __iter__(self) -> Iterator[Task]:
        return iter(self.each)

    def __getitem__(self, index: int) -> Task:
        return self.each[index]

    def read(self, labels: Tensor, rows: int) -> Tensor:
        """The table, from the labels of `forward`."""
        if not isinstance(labels, Tensor):
            raise TypeError(f"labels is a {type(labels).__name__}; expected a tensor")
        if labels.is_floating_point() and self.one_class and not self.named:
            raise TypeError(f"labels has dtype {labels.dtype}; expected integer classes")
        expected = (rows,) if self.columns == 1 else (rows, self.columns)
        if labels.shape not in (expected, (rows, self.columns)):
            raise ValueError(f"labels has shape {tuple(labels.shape)}; expected {expected}")
        # A large number keeps its last digits until the centre is taken off.
        dtype = validate.widest(labels) if self.numbers else torch.float32
        given = labels.reshape(rows, self.columns).to(dtype)
        parts = [task.standard(given[:, task.columns]) for task in self.each]
        for task, own in zip(self.each, parts, strict=True) if validate.is_readable(given) else ():
            wrong, valid = task.invalid(own)
            if len(found := own[wrong & ~own.isnan()]):
                where = f" for the task {task.name!r}" if self.named else ""
                raise ValueError(f"labels holds {found[0].item():g}{where}; expected {valid}")
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def read_any(self, labels: Any, rows: int) -> Tensor:
        """The table on the CPU, from a tensor, an array or a list."""
        if self.one_class and not self.named:
            return _checks.class_labels(labels, rows, self.width).unsqueeze(1).float()
        given = labels.cpu() if isinstance(labels, Tensor) else _checks.doubles("labels", labels)
        return self.read(given if given.numel() or rows else given.reshape(0, self.columns), rows)

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """A head's outputs as the logits, and the numbers' deviations."""
        if outputs.shape[-1] != (expected := self.width + len(self.numbers)):
            raise ValueError(
                f"the head has {outputs.shape[-1]} outputs; expected {expected}. Use for_tasks to "
                "replace a head."
            )
        if not self.numbers:
            return outputs, outputs.new_empty(0)
        outputs = _wide(outputs)
        return outputs[..., : self.width], functional.softplus(outputs[..., self.width :])

    def in_units(self, logits: Tensor) -> Tensor:
        """With each number in the user's units."""
        if not self.numbers:
            return logits
        parts = [logits[..., task.logits] * task.scale + task.centre for task in self.each]
        return torch.cat(parts, dim=-1)

    def losses(self, logits: Tensor, table: Tensor, deviations: Tensor | None = None) -> Tensor:
        """(B,): the sum over the tasks that a row has labels for. Any `deviations` learn too."""
        logits, terms = _wide(logits), []
        for task in self.each:
            targets, known = task.targets(table)
            loss = task.loss(logits[:, task.logits], targets)
            if deviations is not None and isinstance(task, Number):
                error = loss.detach().sqrt()
                loss = loss + poisson_deviance(deviations[:, task.first_deviation], error)
            terms.append(loss * known)
        return sum(terms[1:], terms[0])

    def expected_losses(self, logits: Tensor, deviations: Tensor) -> Tensor:
        """(B,): the target of a layer's uncertainty head."""
        logits, deviations = _wide(logits.detach()), deviations.detach()
        terms = [task.expected_loss(logits[:, task.logits], deviations) for task in self.each]
        return sum(terms[1:], terms[0])

    def mean(self, by_row: Tensor, labels: Tensor, n_items: Tensor | int | None) -> Tensor:
        """A batch's share of the mean, so that accumulated batches add up to the large one.

        `n_items` is Trainer's count of the entries of all their labels, which includes NaN.
        """
        if n_items is not None:
            rows = torch.as_tensor(n_items).to(by_row.device) / self.columns
        elif self.one_class:
            rows = (labels != IGNORED_LABEL).sum()
        else:
            return by_row.sum() / max(len(by_row), 1)
        return by_row.sum() / rows.clamp(min=1)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
