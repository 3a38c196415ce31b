"""The review thresholds, kept with a seal of the model that they were chosen for."""

import hashlib
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer.calibration import IntervalRule, ReviewThreshold
from bayesian_transformer.hf._tasks.kinds import Number
from bayesian_transformer.hf._tasks.tasks import Tasks

_FITTED = re.compile(r"(calibrator\..*temperature|ngrams\..*(mix|bias))$")
_REPLACED = ".original_module."  # by an adapter's copy; a new head's is random at each load
# Stored seals rely on these two values. The weights may be cast to any of the dtypes.
_SAMPLED = 256  # elements of each tensor
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Rule(NamedTuple):
    """What `fit_review_threshold` chooses for a task."""

    threshold: ReviewThreshold
    interval: IntervalRule | None  # for a number


class StoredThreshold(VersionedModule):
    """Each task's rule, as the bits of float64 numbers, which no cast of the model rounds."""

    bits: Tensor
    seal: Tensor  # zeros stand for whatever model is loaded with it
    _FORMAT_VERSION = 2  # 1 had no seal

    def __init__(self, tasks: Tasks) -> None:
        super().__init__()
        self._has_interval = [isinstance(task, Number) for task in tasks]
        size = len(ReviewThreshold._fields) * len(tasks)
        size += len(IntervalRule._fields) * len(tasks.numbers)
        self.register_buffer("bits", _to_bits([math.nan] * size))
        self.register_buffer("seal", torch.zeros(len(_DTYPES), dtype=torch.int64))

    def read(self, model: nn.Module) -> list[Rule]:
        """Empty if there are none, or if the model has changed since."""
        rules = self._stored()
        return rules if rules and _digests(model, _DTYPES[:1])[0] in self.seal.tolist() else []

    def write(self, rules: list[Rule], model: nn.Module) -> None:
        self.bits.copy_(_to_bits([x for rule in rules for part in rule for x in part or ()]))
        self.seal.copy_(torch.tensor(_digests(model, _DTYPES)))

    def clear(self) -> None:
        self.bits.copy_(_to_bits([math.nan] * len(self.bits)))

    def adopt(self, model: nn.Module) -> None:
        """Seals a threshold that was stored without a seal."""
        if not self.bits.is_meta and (rules := self._stored()) and not self.seal.any():
            self.write(rules, model)

    def _stored(self) -> list[Rule]:
        values = iter(self.bits.cpu().view(torch.float64).tolist())

        def take(kind: Any) -> Any:
            return kind(*(next(values) for _ in kind._fields))

        rules = [
            Rule(take(ReviewThreshold), take(IntervalRule) if has_interval else None)
            for has_interval in self._has_interval
        ]
        return [] if math.isnan(rules[0].threshold.threshold) else rules

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        if version < 2:
            state[f"{prefix}seal"] = torch.zeros_like(self.seal)


def _digests(model: nn.Module, dtypes: tuple[torch.dtype, ...]) -> list[int]:
    """Of a sample of every weight, rounded to each dtype, and of the fitted factors.

    Reading every weight would take longer than a prediction, and training changes nearly all.
    """
    weights = [_sample(x) for name, x in model.named_parameters() if _REPLACED not in name]
    buffers = [(name, x) for name, x in model.named_buffers() if _REPLACED not in name]
    exact = [_sample(x) for name, x in buffers if _FITTED.search(name)]
    rounded = (torch.cat([torch.cat(weights).to(dtype).float(), *exact]) for dtype in dtypes)
    hashes = (hashlib.sha256(x.numpy().astype("<f4").tobytes()).digest() for x in rounded)
    return [int.from_bytes(x[:7], "little") for x in hashes]


def _sample(x: Tensor) -> Tensor:
    if x.is_meta or not x.is_floating_point():
        return torch.zeros(0, dtype=torch.float32)
    return x.detach().flatten()[:: x.numel() // _SAMPLED | 1].to("cpu", torch.float32)


def _to_bits(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).view(torch.int64)
