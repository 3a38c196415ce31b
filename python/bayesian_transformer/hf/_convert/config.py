"""A converted model's config: its source's, with the settings of the attention."""

import json
from typing import Any

from bayesian_transformer._common import validate
from bayesian_transformer._layers.config import BayesianLayerConfig, to_config
from bayesian_transformer.hf._convert.attention import IMPLEMENTATION

FORMAT_VERSION = 2  # 1 had no review threshold or running moments, and other units for the bias
SAVED_TYPE, SOURCE_KEY = "bayesian-converted", "bayesian_source_type"
SETTINGS = (
    "k_permutations",
    "radius",
    "permutation_spread",
    "use_learned_permutations",
    "n_positions",
    "perm_temperature",
)


class ConvertedConfig:
    """Its `model_type` is the source's, by which other libraries know the modules' names.

    On disk it has another, so that the Auto classes never take it for a stock model.
    """

    model_type: str
    bayesian_format_version: int = FORMAT_VERSION
    bayesian_attention: Any = None
    tasks: Any = None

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

    def to_json_string(self, use_diff: bool = True) -> str:
        saved = json.loads(super().to_json_string(use_diff)) | {  # type: ignore[misc]
            "model_type": SAVED_TYPE,
            SOURCE_KEY: self.model_type,
            "bayesian_format_version": self.bayesian_format_version,
            # A stock class would load the other weights and only log the bias as unexpected.
            # With this entry it fails instead.
            "attn_implementation": IMPLEMENTATION,
        }
        return json.dumps(saved, indent=2, sort_keys=True) + "\n"


def refuse_newer(version: Any) -> None:
    if validate.count("bayesian_format_version", version) > FORMAT_VERSION:
        raise ValueError(
            f"the converted model has format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade bayes-kernels."
        )


def layer_config(config: Any, heads: int = 1, width: int = 1) -> BayesianLayerConfig:
    """Checks a converted model's config, and gives the settings of an attention of that size."""
    refuse_newer(config.bayesian_format_version)
    if config.bayesian_attention is None:
        raise ValueError("the config has no bayesian_attention; use convert() on a stock model")
    for name in config.bayesian_attention:
        if name not in SETTINGS:
            raise ValueError(f"{name!r} is not a setting; expected one of {', '.join(SETTINGS)}")
    # The stock module gives its dropout with each call.
    given_by_model = {"d_model": width, "n_heads": heads, "dropout": 0.0}
    return to_config(config.bayesian_attention | given_by_model)
