"""A stock class's converted one, made when first needed, and how the Auto classes find it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.models.auto import modeling_auto

from bayesian_transformer.hf._convert.base import Converted
from bayesian_transformer.hf._convert.classifiers import Classifier, TokenClassifier
from bayesian_transformer.hf._convert.config import (
    SAVED_TYPE,
    SOURCE_KEY,
    ConvertedConfig,
    refuse_newer,
)

_PREFIX = "Bayesian"
_HEADS = {
    "ForSequenceClassification": Classifier,
    "ForImageClassification": Classifier,
    "ForAudioClassification": Classifier,
    "ForTokenClassification": TokenClassifier,
}
_CONFIGS: dict[type, Any] = {}


def config_class(stock: type[PreTrainedConfig]) -> Any:
    """It also joins each Auto class that has a model for the stock config."""
    if stock not in _CONFIGS:
        own = _CONFIGS[stock] = _subclass(ConvertedConfig, stock)
        for auto in vars(modeling_auto).values():
            mapping = getattr(auto, "_model_mapping", None) if isinstance(auto, type) else None
            if mapping is not None and (found := mapping.get(stock, None)):
                several = isinstance(found, tuple)
                made = tuple(map(model_class, found)) if several else model_class(found)
                mapping.register(own, made, exist_ok=True)
    return _CONFIGS[stock]


def model_class(stock: Any) -> Any:
    return _model_class(stock, config_class(stock.config_class))


@functools.cache
def _model_class(stock: Any, config: type) -> Any:
    mixin = next((x for end, x in _HEADS.items() if stock.__name__.endswith(end)), Converted)
    made = _subclass(mixin, stock, config_class=config, forward=_finishing(stock.forward))
    # The loader renames some families' weights, but only for classes that it knows.
    for key in (stock.config_class.model_type, stock.__name__):
        if renames := get_checkpoint_conversion_mapping(key):
            register_checkpoint_conversion_mapping(made.__name__, renames, overwrite=True)
    return made


def _subclass(mixin: type, stock: type, **members: Any) -> Any:
    return type(_PREFIX + stock.__name__, (mixin, stock), {"__module__": __name__, **members})


def _finishing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """With the stock signature, from which Trainer learns the columns that a model takes."""
    _, *parameters = inspect.signature(stock).parameters.values()
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        inputs = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
        return self._forward(stock, inputs, num_items_in_batch)

    return forward


def __getattr__(name: str) -> Any:
    """Pickle, and so a process that is spawned, finds classes by name."""
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    stock = getattr(transformers, name.removeprefix(_PREFIX))
    return config_class(stock) if issubclass(stock, PreTrainedConfig) else model_class(stock)


class SavedConfig(PreTrainedConfig):
    """Where `AutoConfig` turns for any converted model's folder."""

    model_type = SAVED_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        values = dict(config_dict)
        refuse_newer(values.get("bayesian_format_version"))
        source = values.pop(SOURCE_KEY, values["model_type"].removeprefix("bayesian-"))
        if source not in CONFIG_MAPPING:
            raise ValueError(
                f"the model was converted from the type {source!r}, which transformers "
                f"{transformers.__version__} does not have"
            )
        own = config_class(CONFIG_MAPPING[source])
        return own.from_dict(values | {"model_type": source}, **kwargs)


# Version 1 had a type for each of its two families.
for _type in (SAVED_TYPE, "bayesian-bert", "bayesian-distilbert"):
    CONFIG_MAPPING.register(_type, SavedConfig)
