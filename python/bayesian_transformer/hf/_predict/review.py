"""The review threshold, kept with a seal of the model that it was chosen for."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer.calibration import ReviewThreshold

_UNSET = (math.nan,) * len(ReviewThreshold._fields)
# Stored seals rely on these two values. The weights may be cast to any of the dtypes.
_SAMPLED = 256  # elements of each tensor
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class StoredThreshold(VersionedModule):
    """Holds the bits of float64 numbers as integers, which no cast of the model rounds."""

    bits: Tensor
    seal: Tensor  # zeros stand for whatever model is loaded with it
    _FORMAT_VERSION = 2  # 1 had no seal

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bits", _to_bits(_UNSET))
        self.register_buffer("seal", torch.zeros(len(_DTYPES), dtype=torch.int64))

    def read(self, model: nn.Module) -> ReviewThreshold | None:
        """None if there is none, or if the model has changed since."""
        rule = _from_bits(self.bits)
        applies = rule is not None and _digests(model, _DTYPES[:1])[0] in self.seal.tolist()
        return rule if applies else None

    def write(self, rule: ReviewThreshold, model: nn.Module) -> None:
        self.bits.copy_(_to_bits(rule))
        self.seal.copy_(torch.tensor(_digests(model, _DTYPES)))

    def clear(self) -> None:
        self.bits.copy_(_to_bits(_UNSET))

    def adopt(self, model: nn.Module) -> None:
        """Seals a threshold that was stored without a seal."""
        if not self.bits.is_meta and (rule := _from_bits(self.bits)) and not self.seal.any():
            self.write(rule, model)

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        if version < 2:
            state[f"{prefix}seal"] = torch.zeros_like(self.seal)


def _digests(model: nn.Module, dtypes: tuple[torch.dtype, ...]) -> list[int]:
    """Of a sample of every weight, rounded to each dtype, and of the fitted factors.

    Reading every weight would take longer than a prediction, and training changes nearly all.
    """
    weights = [_sample(x) for x in model.parameters()]
    fitted = ("calibrator.temperature", "ngrams.mix", "ngrams.bias")
    exact = [_sample(x) for name, x in model.named_buffers() if name.endswith(fitted)]
    rounded = (torch.cat([torch.cat(weights).to(dtype).float(), *exact]) for dtype in dtypes)
    hashes = (hashlib.sha256(x.numpy().astype("<f4").tobytes()).digest() for x in rounded)
    return [int.from_bytes(x[:7], "little") for x in hashes]


def _sample(x: Tensor) -> Tensor:
    if x.is_meta or not x.is_floating_point():
        return torch.zeros(0, dtype=torch.float32)
    return x.detach().flatten()[:: x.numel() // _SAMPLED | 1].to("cpu", torch.float32)


def _from_bits(bits: Tensor) -> ReviewThreshold | None:
    rule = ReviewThreshold(*bits.cpu().view(torch.float64).tolist())
    return None if math.isnan(rule.threshold) else rule


def _to_bits(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).view(torch.int64)
