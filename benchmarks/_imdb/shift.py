"""How well scores tell outside texts from familiar ones of the same lengths."""

import bisect
import random
from typing import Any

import torch
from torch import Tensor

from bayesian_transformer.calibration import error_auroc


def equal_length_controls(
    familiar: list[Tensor], outside: list[Tensor], openings: bool, seed: int
) -> list[Tensor]:
    """For each outside text, as many tokens from a random familiar text that is long enough.

    They are its opening, or a window at a random place, between its own first and last tokens.
    """
    rng, by_length = random.Random(seed), sorted(familiar, key=len)
    controls = []
    for n in map(len, outside):
        text = by_length[rng.randrange(bisect.bisect_left(by_length, n, key=len), len(by_length))]
        start = 1 if openings else rng.randint(1, len(text) - n + 1)
        controls.append(torch.cat([text[:1], text[start : start + n - 2], text[-1:]]))
    return controls


def figures(model: Any, familiar: list[Tensor], outside: list[Tensor], seed: int) -> dict[str, Any]:
    """AUROCs on the odd rows of `outside`. The even rows are for choosing among scores."""
    longest = max(map(len, familiar))
    outside = [text for text in outside[1::2] if 2 <= len(text) <= longest]
    of_outside = _scores(model, outside)
    is_outside = torch.arange(2 * len(outside)) >= len(outside)
    result: dict[str, Any] = {"rows": len(outside)}
    for name, openings in (("openings", True), ("windows", False)):
        of_controls = _scores(model, equal_length_controls(familiar, outside, openings, seed))
        result[f"auroc_against_{name}"] = {
            score: error_auroc(torch.cat([of_controls[score], of_outside[score]]), is_outside)
            for score in of_outside
        }
    return result


def _scores(model: Any, texts: list[Tensor]) -> dict[str, Tensor]:
    out = model.predict(texts)
    widths = (1.0 + model.token_counts.tokens.cpu()).rsqrt()
    return {
        "unfamiliarity": out["unfamiliarity"],
        "token_counts_alone": torch.stack([widths[text].mean() for text in texts]),
        "total": out["uncertainty"]["total"],
        "epistemic": out["uncertainty"]["epistemic"],
    }
