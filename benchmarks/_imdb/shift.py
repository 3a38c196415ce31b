"""How well scores tell outside texts from familiar ones of the same lengths."""

import bisect
import random
from typing import Any

import torch
from torch import Tensor

from bayesian_transformer._data.errors import DataError
from bayesian_transformer.calibration import error_auroc
from benchmarks._imdb import metrics, networks

_ROWS = 1000


def equal_length_controls(familiar: list[Tensor], outside: list[Tensor], seed: int) -> list[Tensor]:
    """For each outside text, as many tokens from a random familiar text that is long enough.

    They are a window at a random place, between the text's own first and last tokens.
    """
    rng, by_length = random.Random(seed), sorted(familiar, key=len)
    controls = []
    for n in map(len, outside):
        text = by_length[rng.randrange(bisect.bisect_left(by_length, n, key=len), len(by_length))]
        start = rng.randint(1, len(text) - n + 1)
        controls.append(torch.cat([text[:1], text[start : start + n - 2], text[-1:]]))
    return controls


def sample(name: str, familiar: list[Tensor], outside: list[Tensor]) -> list[Tensor]:
    """Odd rows alone: `unfamiliarity` was chosen on even rows of the sets that the docs use."""
    if len(outside) < 2:
        raise DataError(f"--shift {name} has one text, and every second one is used; add more")
    longest = max(map(len, familiar))
    usable = [text for text in outside[1::2] if 2 <= len(text) <= longest]
    if not usable:
        raise DataError(f"--shift {name} has no text as short as the longest test text")
    return random.Random(0).sample(usable, min(_ROWS, len(usable)))


def figures(network: Any, familiar: list[Tensor], outside: list[Tensor]) -> dict[str, float]:
    """Each score's AUROC for being outside."""
    out = networks.score(network, equal_length_controls(familiar, outside, 0) + outside)
    is_outside = torch.arange(2 * len(outside)) >= len(outside)
    p = metrics.predict(out["pass_logits"], is_outside)
    scores = {"top_probability": p.doubt}
    if "unfamiliarity" in out:
        scores = {key: p.uncertainty[key] for key in ("total", "epistemic")}
        scores |= {key: out[key] for key in ("layer_uncertainty", "unfamiliarity")}
    return {name: error_auroc(score, is_outside) for name, score in scores.items()}
