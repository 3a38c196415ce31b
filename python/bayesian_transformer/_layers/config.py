"""The settings of a layer, and of one call."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from bayes_kernels._private import limits
from bayesian_transformer._common import validate

# Accepted so that one dict can serve a whole experiment.
_IGNORED = ("vocab_size", "max_seq_length", "weight_decay", "learning_rate", "batch_size", "epochs")


@dataclasses.dataclass(frozen=True)
class BayesianLayerConfig:
    """Every setting of a layer. docs/layer.md says what each does."""

    d_model: int
    n_heads: int
    k_permutations: int = 5
    dropout: float = 0.1
    d_ff: int | None = None  # resolved to 4 * d_model
    radius: int = 8
    permutation_spread: float = 0.5
    use_learned_permutations: bool = True
    n_positions: int = 64
    perm_temperature: float = 1.0
    loss_head_width: int = 8

    def __post_init__(self) -> None:
        d_model = validate.count("d_model", self.d_model)
        resolved = {
            "d_model": d_model,
            "n_heads": validate.count("n_heads", self.n_heads),
            "k_permutations": validate.count("k_permutations", self.k_permutations),
            "dropout": validate.number("dropout", self.dropout, 0, 1),
            "d_ff": 4 * d_model if self.d_ff is None else validate.count("d_ff", self.d_ff),
            "radius": validate.count("radius", self.radius, 0),
            "permutation_spread": validate.number("permutation_spread", self.permutation_spread, 0),
            "n_positions": validate.count("n_positions", self.n_positions),
            "perm_temperature": validate.positive("perm_temperature", self.perm_temperature),
            "loss_head_width": validate.count("loss_head_width", self.loss_head_width),
        }
        for name, value in resolved.items():
            object.__setattr__(self, name, value)
        if self.use_learned_permutations:
            check_order_logits(self.k_permutations, self.n_positions)
        if d_model % self.n_heads:
            raise ValueError(
                f"d_model is {d_model}; expected a multiple of n_heads, {self.n_heads}"
            )
        if not isinstance(self.use_learned_permutations, bool):
            raise TypeError(
                f"use_learned_permutations is {self.use_learned_permutations!r}; "
                "expected True or False"
            )


def check_order_logits(k: int, n_positions: int) -> None:
    limits.check("k_permutations * n_positions**2", k * n_positions**2, limits.ORDER_LOGITS)


def to_config(config: Any) -> BayesianLayerConfig:
    """From a mapping, or from any dataclass whose fields are config keys."""
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        config = dataclasses.asdict(config)
    if not isinstance(config, Mapping):
        raise TypeError(f"config is a {type(config).__name__}; expected a dict or a dataclass")
    known = [field.name for field in dataclasses.fields(BayesianLayerConfig)]
    for key in config:
        if key not in known and key not in _IGNORED:
            nearest = difflib.get_close_matches(str(key), [*known, *_IGNORED], n=1, cutoff=0)[0]
            raise ValueError(f"config has the unknown key {key!r}; did you mean {nearest!r}?")
    for key in ("d_model", "n_heads"):
        if key not in config:
            raise ValueError(f"config has no {key!r}, which is required")
    return BayesianLayerConfig(**{key: config[key] for key in known if key in config})


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The choices of `nn.TransformerEncoderLayer` that a config does not hold."""

    activation: Callable[[Tensor], Tensor] = nn.functional.relu
    layer_norm_eps: float = 1e-5
    batch_first: bool = True
    norm_first: bool = False
    bias: bool = True


class Wanted(NamedTuple):
    """What a call asks for, besides the hidden states."""

    uncertainty: bool = False
    passes: bool = False
    features: bool = False
    weights: bool = False
