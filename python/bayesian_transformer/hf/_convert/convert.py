"""Puts permuted attention into a pretrained BERT or DistilBERT."""

from typing import Any

from torch import nn

from bayesian_transformer.hf._convert.base import is_ours
from bayesian_transformer.hf._convert.config import SETTINGS, layer_config
from bayesian_transformer.hf._convert.models import CONVERTED_CLASSES


def convert(model: nn.Module, **settings: Any) -> Any:
    """A copy of a BERT or DistilBERT `model` whose attention averages over token orders.

    Its position bias starts at zero, so it starts with the source's outputs and equal passes.
    `settings` are the layer's `k_permutations`, `radius`, `permutation_spread`,
    `use_learned_permutations` (False here), `n_positions` and `perm_temperature`.
    """
    # A subclass is refused too: the copy would lose whatever it overrides.
    target = CONVERTED_CLASSES.get(type(model))
    if target is None:
        names = ", ".join(stock.__name__ for stock in CONVERTED_CLASSES)
        raise ValueError(f"model is a {type(model).__name__}; expected one of {names}")
    converted = target(_config(model.config, target.config_class, settings))
    if getattr(model, "pooler", True) is None:
        converted.pooler = None
    converted.to(model.device, model.dtype)
    _copy_weights(model, converted)
    return converted.train(model.training)


def _config(source: Any, config_class: Any, settings: dict[str, Any]) -> Any:
    values = source.to_dict() | {"output_attentions": False, "tasks": None}
    del values["model_type"]
    config = config_class(**values)
    config.bayesian_attention = {"use_learned_permutations": False} | settings
    # Saved in full, so that a later change of the defaults leaves this model alone.
    resolved = layer_config(config)
    config.bayesian_attention = {name: getattr(resolved, name) for name in SETTINGS}
    return config


def _copy_weights(source: nn.Module, converted: nn.Module) -> None:
    missing, unexpected = converted.load_state_dict(source.state_dict(), strict=False)
    lost = [name for name in missing if not is_ours(name)]
    if odd := unexpected + lost:
        raise ValueError(
            f"model differs from a stock {type(source).__name__} at {odd[0]}; convert it before "
            "adding adapters, quantising or replacing modules"
        )
    for name, parameter in source.named_parameters():
        converted.get_parameter(name).requires_grad_(parameter.requires_grad)
