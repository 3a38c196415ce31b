"""`load`, apart from what it imports: the layers need none of that."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayesian_transformer._workflow.model import TextModel


def load(model: str | os.PathLike[str], device: str | None = None) -> "TextModel":
    """A folder from `bayesian-transformer train`, whose `predict` takes strings.

    It needs the `workflow` extra, and takes a GPU if there is one.
    """
    from bayesian_transformer._workflow import model as models

    return models.load(model, device)
