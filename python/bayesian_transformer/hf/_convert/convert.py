"""Puts permuted attention into a pretrained encoder."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from bayesian_transformer.hf._convert import anatomy
from bayesian_transformer.hf._convert.base import Converted, is_ours
from bayesian_transformer.hf._convert.classes import config_class, model_class
from bayesian_transformer.hf._convert.config import SETTINGS, layer_config


def convert(model: nn.Module, **settings: Any) -> Any:
    """A copy of a model of transformers whose bidirectional self-attention averages over orders.

    Its position bias starts at zero, so it starts with the source's outputs and equal passes.
    `settings` are the layer's `k_permutations`, `radius`, `permutation_spread`,
    `use_learned_permutations` (False here), `n_positions` and `perm_temperature`.
    """
    stock = type(model)
    if isinstance(model, Converted):
        raise ValueError(f"model is a {stock.__name__}, which is converted already")
    if not isinstance(model, PreTrainedModel) or not stock.__module__.startswith("transformers."):
        raise ValueError(
            f"model is a {stock.__name__}; expected one of transformers' own classes, which the "
            "Auto classes can load again. Convert a model before you wrap it."
        )
    anatomy.self_attentions(model)
    converted = model_class(stock)(_config(model.config, settings))
    if getattr(model, "pooler", True) is None:
        converted.pooler = None
    if hasattr(model, "generation_config"):
        converted.generation_config = copy.deepcopy(model.generation_config)
    converted.to(model.device, model.dtype)
    _copy_weights(model, converted)
    return converted.train(model.training)


def _config(source: Any, settings: dict[str, Any]) -> Any:
    config = copy.deepcopy(source)
    config.__class__ = config_class(type(source))
    # Under its source's name, an adapter's loader would take the source for its base.
    config.name_or_path, config.output_attentions, config.tasks = "", False, None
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
    buffers = dict(source.named_buffers())  # Rotary tables stay float32 in a half model.
    for name, buffer in converted.named_buffers():
        if name in buffers:
            buffer.data = buffers[name].clone()
    for name, parameter in source.named_parameters():
        converted.get_parameter(name).requires_grad_(parameter.requires_grad)
