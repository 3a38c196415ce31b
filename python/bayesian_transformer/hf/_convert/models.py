"""The converted class of each stock class."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers

from bayesian_transformer.hf._convert.base import Converted
from bayesian_transformer.hf._convert.classifiers import Classifier, TokenClassifier
from bayesian_transformer.hf._convert.config import BayesianBertConfig, BayesianDistilBertConfig

_FAMILIES = {
    "Bert": (BayesianBertConfig, "encoder.layer", "attention.self"),
    "DistilBert": (BayesianDistilBertConfig, "transformer.layer", "attention"),
}
_HEADS = {
    "Model": Converted,
    "ForSequenceClassification": Classifier,
    "ForTokenClassification": TokenClassifier,
    "ForMultipleChoice": Converted,
    "ForQuestionAnswering": Converted,
    "ForMaskedLM": Converted,
}


def _finishing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """With the stock signature, from which Trainer learns the columns that a model takes."""
    _, *parameters = inspect.signature(stock).parameters.values()
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        inputs = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
        return self._forward(stock, inputs, num_items_in_batch)

    return forward


def _define(family: str, head: str) -> type[Any]:
    config, blocks, attention = _FAMILIES[family]
    converted = type(
        f"Bayesian{family}{head}",
        (_HEADS[head], getattr(transformers, family + head)),
        {
            "__module__": __name__,
            "config_class": config,
            "forward": _finishing(getattr(transformers, family + head).forward),
            "_blocks_path": blocks,
            "_attention_path": attention,
        },
    )
    globals()[converted.__name__] = converted  # pickle finds classes by name
    auto = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
    auto.register(config, converted)
    return converted


CONVERTED_CLASSES = {
    getattr(transformers, family + head): _define(family, head)
    for family in _FAMILIES
    for head in _HEADS
}
