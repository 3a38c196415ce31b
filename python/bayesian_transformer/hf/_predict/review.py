"""The review threshold, kept with the weights that it was chosen for."""

import math

import torch
from torch import Tensor

from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer.calibration import ReviewThreshold

_UNSET = (math.nan,) * len(ReviewThreshold._fields)


class StoredThreshold(VersionedModule):
    """Holds the bits of float64 numbers as integers, which no cast of the model rounds."""

    bits: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bits", _to_bits(_UNSET))

    def read(self) -> ReviewThreshold | None:
        rule = ReviewThreshold(*self.bits.cpu().view(torch.float64).tolist())
        return None if math.isnan(rule.threshold) else rule

    def write(self, rule: ReviewThreshold | None) -> None:
        self.bits.copy_(_to_bits(rule or _UNSET))


def _to_bits(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).view(torch.int64)
