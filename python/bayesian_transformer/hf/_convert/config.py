"""Configs of converted models. Their own model types keep the Auto classes from the stock ones."""

from typing import Any

from transformers import AutoConfig, BertConfig, DistilBertConfig

from bayesian_transformer._common import validate
from bayesian_transformer._layers.config import BayesianLayerConfig, to_config
from bayesian_transformer.hf._convert.attention import IMPLEMENTATION

FORMAT_VERSION = 2  # 1 had no review threshold or token counts, and other units for the bias
SETTINGS = (
    "k_permutations",
    "radius",
    "permutation_spread",
    "use_learned_permutations",
    "n_positions",
    "perm_temperature",
)


class _Converted:
    @property
    def _attn_implementation(self) -> str:
        return IMPLEMENTATION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        if value not in (None, IMPLEMENTATION):
            raise ValueError(
                f"attn_implementation is {value!r}, which would ignore the position bias of a "
                f"converted model; expected None or {IMPLEMENTATION!r}"
            )

    def to_dict(self) -> dict[str, Any]:
        # A stock class would load the other weights and only log the bias as unexpected.
        # With this entry it fails instead.
        return {**super().to_dict(), "attn_implementation": IMPLEMENTATION}  # type: ignore[misc]


class BayesianBertConfig(_Converted, BertConfig):
    model_type = "bayesian-bert"
    bayesian_format_version: int = FORMAT_VERSION
    bayesian_attention: dict[str, Any] | None = None
    tasks: Any = None


class BayesianDistilBertConfig(_Converted, DistilBertConfig):
    model_type = "bayesian-distilbert"
    bayesian_format_version: int = FORMAT_VERSION
    bayesian_attention: dict[str, Any] | None = None
    tasks: Any = None


def layer_config(config: Any) -> BayesianLayerConfig:
    """Checks a converted model's config, and gives the settings of its attention."""
    version = validate.count("bayesian_format_version", config.bayesian_format_version)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the converted model has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade bayes-kernels."
        )
    if config.bayesian_attention is None:
        raise ValueError("the config has no bayesian_attention; use convert() on a stock model")
    for name in config.bayesian_attention:
        if name not in SETTINGS:
            raise ValueError(f"{name!r} is not a setting; expected one of {', '.join(SETTINGS)}")
    if getattr(config, "is_decoder", False):
        raise ValueError("config.is_decoder is True; expected an encoder, which needs no cache")
    is_bert = isinstance(config, BertConfig)
    given_by_model = {
        "d_model": config.hidden_size,
        "n_heads": config.num_attention_heads,
        "dropout": config.attention_probs_dropout_prob if is_bert else config.attention_dropout,
    }
    return to_config(config.bayesian_attention | given_by_model)


for _config in (BayesianBertConfig, BayesianDistilBertConfig):
    AutoConfig.register(_config.model_type, _config)
