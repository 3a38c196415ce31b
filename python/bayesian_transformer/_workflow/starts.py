"""The model that `train` starts from, and its recipe."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from bayesian_transformer import hf
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._training.groups import parameter_groups
from bayesian_transformer._workflow import processes, tokens, training
from bayesian_transformer._workflow.model import (
    TextModel,
    is_from_scratch,
    load_network,
    most_tokens,
)
from bayesian_transformer._workflow.recipe import (
    ClassifierRecipe,
    classifier_config,
    new_classifier,
)
from bayesian_transformer._workflow.rows import Labelled
from bayesian_transformer.hf._predict.predictor import Predictor

# The recipe's six epochs are for IMDB's size. Fewer rows need more of them, and more rows fewer.
_ROWS_SEEN, _FEWEST_EPOCHS, _MOST_EPOCHS = 138_000, 3, 20
_FINE_TUNING = ClassifierRecipe(lr=5e-5, batch_size=16, train_length=256, window=0)
_FINE_TUNING_ROWS_SEEN, _MOST_FINE_TUNING_EPOCHS = 15_000, 10


class Start(NamedTuple):
    reader: TextModel
    recipe: ClassifierRecipe

    def optimizer(self) -> torch.optim.Optimizer:
        model = self.reader.model
        if is_from_scratch(model):
            return training.make_optimizer(model, self.recipe)
        return torch.optim.AdamW(parameter_groups(model, lr=self.recipe.lr))


def earlier_model(name: str) -> tuple[Any, Any]:
    """A model of ours, or a pretrained encoder once converted; and its tokenizer."""
    model = load_network(name).float()
    if is_from_scratch(model):
        hf.decompress(model)
    elif not isinstance(model, Predictor):
        try:
            model = hf.convert(model)
        except ValueError as error:
            raise DataError(f"--from {name} cannot be converted: {error}") from error
    return model, tokens.load_tokenizer(name)


def start(data: Labelled, earlier: tuple[Any, Any] | None, epochs: int | None) -> Start:
    """For the training rows."""
    recipe, rows = ClassifierRecipe(), len(data.texts)
    usual = min(max(round(_ROWS_SEEN / rows), _FEWEST_EPOCHS), _MOST_EPOCHS)
    if earlier is None:
        made = tokens.new_tokenizer(data.texts) if processes.rank() == 0 else None
        tokenizer = processes.of_first(made)
        model = new_classifier(recipe, classifier_config(recipe, tokenizer, ["no", "yes"]))
    else:
        model, tokenizer = earlier
    if not is_from_scratch(model):
        length = min(_FINE_TUNING.train_length, most_tokens(model))
        recipe = dataclasses.replace(_FINE_TUNING, train_length=length)
        usual = min(max(math.ceil(_FINE_TUNING_ROWS_SEEN / rows), 2), _MOST_FINE_TUNING_EPOCHS)
    hf.for_tasks(model, [task._asdict() for task in data.tasks], torch.from_numpy(data.targets))
    return Start(TextModel(model, tokenizer), dataclasses.replace(recipe, epochs=epochs or usual))
