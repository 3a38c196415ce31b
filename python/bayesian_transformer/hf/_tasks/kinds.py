"""Each kind of task: its labels, its loss, and what it makes of the passes.

A number is in standard units here, `(value - centre) / scale`, except in `predicted`'s result.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer.calibration import TemperatureScaler

IGNORED_LABEL = -100  # as in transformers


@dataclasses.dataclass(frozen=True)
class Task:
    """Methods take the task's own columns, of the logits and of the table of labels."""

    name: str
    labels: tuple[str, ...]
    centre: float = 0.0
    scale: float = 1.0
    # What the tasks before this one take.
    first_logit: int = 0
    first_column: int = 0
    first_deviation: int = 0

    kind: ClassVar[str]
    problem_type: ClassVar[str]  # transformers' name for the kind
    fewest_labels: ClassVar[int]

    @property
    def logits(self) -> slice:
        return slice(self.first_logit, self.first_logit + max(len(self.labels), 1))

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + 1)

    def entry(self) -> dict[str, Any]:
        """As in `config.tasks`."""
        return {"name": self.name, "kind": self.kind, "labels": list(self.labels)}

    def targets(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """From the whole table: the labels, with 0 for those missing, and which rows have them."""
        own = table[:, self.columns]
        known = ~own.isnan().any(1)
        return own.where(known.unsqueeze(1), 0), known

    def passes(self, scored: Mapping[str, Tensor]) -> Tensor:
        """(N, k, ..., its outputs), on the CPU.

        Passes can be so close that fp32 would round the difference of their entropies to noise.
        """
        return scored["pass_logits"][..., self.logits].cpu().double()

    def standard(self, given: Tensor) -> Tensor:
        """The users' labels, as the other methods take them."""
        return given

    def invalid(self, labels: Tensor) -> tuple[Tensor, str]:
        """Which labels are wrong, whatever that says of NaN, and what is expected."""
        raise NotImplementedError

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(N,)."""
        raise NotImplementedError

    def slope(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The gradient of `loss`, for fits that cannot afford autograd's memory."""
        raise NotImplementedError

    def expected_loss(self, logits: Tensor, deviations: Tensor) -> Tensor:
        """(N,): how wrong the head itself expects to be."""
        raise NotImplementedError

    def predicted(self, passes: Tensor, scaler: TemperatureScaler) -> dict[str, Any]:
        """The task's keys in `predict`."""
        raise NotImplementedError


class Choice(Task):
    """A task whose answer is right or wrong."""

    def as_classes(self, passes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """(M, k, C) logits and (M,) classes, with a row for each decision."""
        raise NotImplementedError

    def indicators(self, targets: Tensor) -> Tensor:
        """A 0 or 1 for each logit."""
        raise NotImplementedError

    def errors(self, probs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError


class OneClass(Choice):
    kind, problem_type, fewest_labels = "class", "single_label_classification", 2

    def standard(self, given: Tensor) -> Tensor:
        return given.where(given != IGNORED_LABEL, torch.nan)

    def invalid(self, labels: Tensor) -> tuple[Tensor, str]:
        last = len(self.labels) - 1
        return labels != labels.round().clamp(0, last), f"a class from 0 to {last}"

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets[:, 0].long(), reduction="none")

    def slope(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.softmax(1) - self.indicators(targets)

    def expected_loss(self, logits: Tensor, deviations: Tensor) -> Tensor:
        return torch.special.entr(logits.softmax(1)).sum(1)

    def predicted(self, passes: Tensor, scaler: TemperatureScaler) -> dict[str, Any]:
        probs = scaler(passes).softmax(-1)
        return {"probs": probs.mean(1), "uncertainty": decompose_uncertainty(probs, dim=1)}

    def as_classes(self, passes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return passes, targets[:, 0].long()

    def indicators(self, targets: Tensor) -> Tensor:
        return targets.new_zeros(len(targets), len(self.labels)).scatter_(1, targets.long(), 1)

    def errors(self, probs: Tensor, targets: Tensor) -> Tensor:
        return probs.argmax(1) != targets[:, 0]


class Labels(Choice):
    """Each label is a choice between two classes. Their losses and entropies add up."""

    kind, problem_type, fewest_labels = "labels", "multi_label_classification", 1

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + len(self.labels))

    def invalid(self, labels: Tensor) -> tuple[Tensor, str]:
        return (labels != 0) & (labels != 1), "0 or 1"

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        each = functional.binary_cross_entropy_with_logits
        return each(logits, targets.to(logits.dtype), reduction="none").sum(1)

    def slope(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.sigmoid() - targets

    def expected_loss(self, logits: Tensor, deviations: Tensor) -> Tensor:
        return torch.special.entr(_two_classes(logits).softmax(2)).sum((1, 2))

    def predicted(self, passes: Tensor, scaler: TemperatureScaler) -> dict[str, Any]:
        logits = scaler(passes)
        probs = torch.stack([(-logits).sigmoid(), logits.sigmoid()], dim=-1)
        by_label = decompose_uncertainty(probs, dim=1)
        uncertainty = {name: x.sum(1) for name, x in by_label.items()}
        return {"probs": probs[..., 1].mean(1), "uncertainty": uncertainty}

    def as_classes(self, passes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return _two_classes(passes.transpose(1, 2).flatten(0, 1)), targets.flatten().long()

    def indicators(self, targets: Tensor) -> Tensor:
        return targets

    def errors(self, probs: Tensor, targets: Tensor) -> Tensor:
        return ((probs > 0.5) != targets.bool()).any(1)


class Number(Task):
    """Besides its logit it has a deviation: the absolute error that the head expects."""

    kind, problem_type, fewest_labels = "number", "regression", 0

    def entry(self) -> dict[str, Any]:
        return super().entry() | {"centre": self.centre, "scale": self.scale}

    def passes(self, scored: Mapping[str, Tensor]) -> Tensor:
        deviations = scored["pass_deviations"][..., self.first_deviation, None]
        return torch.cat([super().passes(scored), deviations.cpu().double()], dim=-1)

    def standard(self, given: Tensor) -> Tensor:
        return (given - self.centre) / self.scale

    def in_units(self, standard: Tensor) -> Tensor:
        return standard * self.scale + self.centre

    def invalid(self, labels: Tensor) -> tuple[Tensor, str]:
        return labels.isinf(), "a finite number"

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets.to(logits.dtype)).square()[:, 0]

    def slope(self, logits: Tensor, targets: Tensor) -> Tensor:
        return 2 * (logits - targets)

    def expected_loss(self, logits: Tensor, deviations: Tensor) -> Tensor:
        return deviations[:, self.first_deviation].square()

    def predicted(self, passes: Tensor, scaler: TemperatureScaler) -> dict[str, Any]:
        """The temperature is a factor on the deviation."""
        values, deviations = passes.unbind(2)
        mean, factor = values.mean(1), self.scale * scaler.temperature.item()
        aleatoric = factor * deviations.mean(1)
        epistemic = factor * (values - mean.unsqueeze(1)).abs().mean(1)
        parts = {"total": aleatoric + epistemic, "epistemic": epistemic, "aleatoric": aleatoric}
        return {"value": self.in_units(mean), "uncertainty": parts}


KINDS: dict[str, type[Task]] = {kind.kind: kind for kind in (OneClass, Labels, Number)}


def _two_classes(logits: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(logits), logits], dim=-1)
