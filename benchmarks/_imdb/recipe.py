"""What is trained, and how."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks._imdb.data import DataError


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The settings of a run. Every transformer gets the same, apart from its order information."""

    d_model: int = 128
    n_heads: int = 4
    k_permutations: int = 5
    radius: int = 4
    permutation_spread: float = 0.4
    # Both strengthen a token's neighbours at the start, so that features can learn phrases.
    bias_peak: float = 8.0
    attention_gain: float = 3.0  # on the output projection's starting weights
    positions: str = "sinusoidal"  # of the standard model; or "none"
    dropout: float = 0.1
    word_dropout: float = 0.1
    epochs: int = 3
    batch_size: int = 32
    lr: float = 1e-3
    embedding_lr: float = 1.5e-2
    embedding_eps: float = 3e-3
    permutation_lr: float = 0.01  # at 0.1, half of all neighbours drift apart
    bias_lr: float = 0.002
    train_length: int = 512
    test_length: int = 2048
    validation_share: float = 0.08
    train_rows: int | None = None  # None takes all
    test_rows: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "positions":
                valid, expected = value in ("sinusoidal", "none"), "'sinusoidal' or 'none'"
            elif field.type is float:
                valid, expected = type(value) in (int, float) and value >= 0, "a number from 0"
            else:
                least = 0 if field.name == "radius" else 1
                valid = (type(value) is int and value >= least) or value is field.default is None
                expected = f"an integer from {least}"
            if not valid:
                raise DataError(f"the recipe's {field.name} is {value!r}; expected {expected}")
        for name in ("dropout", "word_dropout", "validation_share"):
            if getattr(self, name) >= 1:
                raise DataError(f"the recipe's {name} is {getattr(self, name)}; expected under 1")
        if not self.embedding_eps:
            raise DataError("the recipe's embedding_eps is 0; expected a positive number")
        if self.d_model % self.n_heads:
            raise DataError(
                f"the recipe's d_model is {self.d_model}; expected a multiple of {self.n_heads}"
            )

    def with_changes(self, changes: dict[str, Any]) -> "Recipe":
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := [key for key in changes if key not in known]:
            raise DataError(f"the recipe has no {unknown[0]!r}; expected one of {', '.join(known)}")
        return dataclasses.replace(self, **changes)


FAMILIES = ("bayesian", "standard")
Recipes = dict[str, Recipe]  # by family

QUICK = {
    "epochs": 3,
    "train_length": 128,
    "test_length": 128,
    "train_rows": 2000,
    "test_rows": 1000,
}
# These choose the rows and tokens, on which all models must agree.
_OF_DATA = ("train_length", "test_length", "validation_share", "train_rows", "test_rows")
# Where a family's best settings on validation data differ from the defaults above.
_TUNED: dict[str, dict[str, Any]] = {
    "bayesian": {},
    "standard": {"positions": "none", "lr": 2e-3, "word_dropout": 0.2, "embedding_eps": 1e-2},
}


def make_recipes(base: dict[str, Any], path: Path | None = None) -> Recipes:
    """The tuned recipes, changed by `base` and then by a JSON file.

    The file holds settings for all, and under "bayesian" or "standard" those of one family.
    A sweep's result file will do.
    """
    changes = read_changes(path)
    shared = base | {key: value for key, value in changes.items() if key not in FAMILIES}
    recipes = {}
    for family in FAMILIES:
        own = changes.get(family, {})
        if not isinstance(own, dict):
            raise DataError(f"{path} has {own!r} under {family!r}; expected an object of settings")
        if misplaced := [key for key in own if key in _OF_DATA]:
            raise DataError(f"{path} sets {misplaced[0]} for one family; set it at the top level")
        recipes[family] = Recipe().with_changes(_TUNED[family] | shared | own)
    return recipes


def read_changes(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read the recipe {path}: {error}") from error
    settings = content.get("best", content) if isinstance(content, dict) else content
    if not isinstance(settings, dict):
        raise DataError(f"{path} holds a {type(settings).__name__}; expected a JSON object")
    return settings
