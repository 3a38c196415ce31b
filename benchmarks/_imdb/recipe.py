"""The recipes of the comparison's two families of models."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._workflow.recipe import ClassifierRecipe

_OFF_AT_ZERO = ("window", "max_pairs", "adversarial_norm")
# The recipe without those three, which then does best with less training.
PLAIN: dict[str, Any] = dict.fromkeys(_OFF_AT_ZERO, 0)
PLAIN |= {"epochs": 3, "train_length": 512, "word_dropout": 0.1, "lr": 1e-3}


@dataclasses.dataclass(frozen=True)
class Recipe(ClassifierRecipe):
    """The settings of a run. Every transformer gets the same, apart from its order information."""

    positions: str = "sinusoidal"  # of the standard model; or "none"
    train_rows: int | None = None  # None takes all
    test_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positions not in ("sinusoidal", "none"):
            raise DataError(
                f"the recipe's positions is {self.positions!r}; expected 'sinusoidal' or 'none'"
            )

    def settings(self) -> dict[str, Any]:
        """In the order that the names of stored runs' folders depend on."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "positions"]
        names.remove("ngrams")  # They are fitted apart.
        names.insert(names.index("dropout"), "positions")
        kept = [name for name in names if name not in _OFF_AT_ZERO or getattr(self, name)]
        return {name: getattr(self, name) for name in kept}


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
    "standard": {"positions": "none", "lr": 1e-3, "adversarial_norm": 2.0},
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
