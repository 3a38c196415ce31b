"""What a model says of some texts in one task, as arrays and as the fields that users get."""

from typing import Any, NamedTuple

import numpy as np

from bayesian_transformer._data.tasks import Task

COVERAGE = 0.9  # of a number's interval


class Answers(NamedTuple):
    """Each has a row for each text."""

    values: np.ndarray  # the probability of each class or label; or a number, its low and its high
    uncertainty: np.ndarray
    needs_review: np.ndarray

    @classmethod
    def of(cls, task: Task, out: dict[str, Any]) -> "Answers":
        """From a task's part of `predict`. Without a fitted threshold, all need review."""
        total = out["uncertainty"]["total"]
        if task.kind == "number":
            value = out["value"].cpu().double().numpy()
            ends = (
                out[end].cpu().numpy() if end in out else value + missing
                for end, missing in (("low", -np.inf), ("high", np.inf))
            )
            values = np.stack([value, *ends], axis=1)
        else:
            values = out["probs"].cpu().numpy()
        flags = out.get("needs_review", total.new_ones(len(total))).bool()
        return cls(values, total.cpu().numpy(), flags.cpu().numpy())

    @classmethod
    def joined(cls, parts: list["Answers"]) -> "Answers":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, rows: np.ndarray) -> "Answers":
        return Answers(*(x[rows] for x in self))

    def decisions(self, task: Task) -> np.ndarray:
        """(N, task.columns), as a table of targets is."""
        if task.kind == "class":
            return self.values.argmax(1)[:, None]
        return self.values > 0.5 if task.kind == "labels" else self.values[:, :1]

    def confidence(self, task: Task) -> np.ndarray:
        """The chance that the answer is right: every label of it, or a number's interval."""
        if task.kind == "number":
            return np.full(len(self.values), COVERAGE)
        if task.kind == "labels":
            return np.maximum(self.values, 1 - self.values).prod(1)
        return self.values.max(1)

    def columns(self, task: Task) -> list[list[Any]]:
        """In the order of `fields`."""
        numbers = [self.confidence(task), self.uncertainty]
        first = [as_written(task, self.decisions(task)), *map(_rounded, numbers)]
        ends = self.values[:, 1:].T if task.kind == "number" else ()
        return [*first, self.needs_review.tolist(), *map(_finite, ends)]


def fields(task: Task) -> dict[str, Any]:
    kind = {"class": str, "labels": list[str], "number": float}[task.kind]
    usual = {"prediction": kind, "confidence": float, "uncertainty": float, "needs_review": bool}
    return usual | ({"low": float, "high": float} if task.kind == "number" else {})


def as_written(task: Task, targets: np.ndarray) -> list[Any]:
    """Rows of a table of targets, as the user wrote them."""
    if task.kind == "class":
        return [task.labels[index] for index in targets[:, 0].astype(int).tolist()]
    if task.kind == "labels":
        return [[task.labels[index] for index in np.flatnonzero(row)] for row in targets]
    return _finite(targets[:, 0])


def _finite(values: np.ndarray) -> list[float | None]:
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


def _rounded(values: np.ndarray) -> list[float | None]:
    """To six digits, or an fp32 number would show ten more that mean nothing."""
    return [x if x is None else float(f"{x:.6g}") for x in _finite(values)]
