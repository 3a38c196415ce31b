"""What is trained, and how. docs/imdb.md gives the reasons for the defaults."""

import dataclasses
from typing import Any, TypeVar

from bayesian_transformer._data.errors import DataError
from bayesian_transformer.hf import (
    BayesianTransformerConfig,
    BayesianTransformerForSequenceClassification,
)

_Self = TypeVar("_Self", bound="ClassifierRecipe")


@dataclasses.dataclass(frozen=True)
class ClassifierRecipe:
    d_model: int = 128
    n_heads: int = 4
    k_permutations: int = 5
    radius: int = 4
    permutation_spread: float = 0.4
    # Both strengthen a token's neighbours at the start, so that features can learn phrases.
    bias_peak: float = 8.0
    attention_gain: float = 3.0  # on the output projection's starting weights
    dropout: float = 0.1
    word_dropout: float = 0.2
    epochs: int = 6
    batch_size: int = 32
    lr: float = 5e-4
    embedding_lr: float = 1.5e-2
    embedding_eps: float = 3e-3
    permutation_lr: float = 0.01  # at 0.1, half of all neighbours drift apart
    bias_lr: float = 0.002
    train_length: int = 2048
    test_length: int = 2048
    validation_share: float = 0.08
    # Each of these three is off at 0.
    window: int = 256  # every epoch sees so many tokens of a text, from a random place
    max_pairs: int = 200_000
    adversarial_norm: float = 1.5
    ngrams: bool = True  # whether a regression on n-grams is mixed in

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is str:  # a subclass checks its own
                continue
            if field.type is bool:
                valid, expected = type(value) is bool, "true or false"
            elif field.type is float:
                valid, expected = type(value) in (int, float) and value >= 0, "a number from 0"
            else:
                least = 0 if field.name in ("radius", "window", "max_pairs") else 1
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

    def with_changes(self: _Self, changes: dict[str, Any]) -> _Self:
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := [key for key in changes if key not in known]:
            raise DataError(f"the recipe has no {unknown[0]!r}; expected one of {', '.join(known)}")
        return dataclasses.replace(self, **changes)


def classifier_config(
    recipe: ClassifierRecipe, tokenizer: Any, classes: list[str], **changes: Any
) -> BayesianTransformerConfig:
    shared = "d_model n_heads k_permutations radius permutation_spread dropout word_dropout"
    shared += " adversarial_norm"
    return BayesianTransformerConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        id2label=dict(enumerate(classes)),
        label2id={label: index for index, label in enumerate(classes)},
        attention_dropout=0.0,  # with any, a baseline would lose PyTorch's fast kernel
        **{key: getattr(recipe, key) for key in shared.split()} | changes,
    )


def new_classifier(
    recipe: ClassifierRecipe, config: BayesianTransformerConfig
) -> BayesianTransformerForSequenceClassification:
    model = BayesianTransformerForSequenceClassification(config)
    attention = model.layers[0].self_attn
    attention.averaging.set_peaks(recipe.bias_peak)
    attention.out_proj.weight.detach().mul_(recipe.attention_gain)
    return model
