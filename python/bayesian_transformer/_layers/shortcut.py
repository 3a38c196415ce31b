"""Hands a layer's weights to `encoder_inference`, if nobody could tell that no module was called.

Modules are read through their dicts: `nn.Module.__getattr__` would cost a short text a tenth more.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from bayes_kernels._private import encoder, encoder_inference, is_plain_inference
from bayesian_transformer._layers.attention import SelfAttention
from bayesian_transformer._layers.averaging import BIAS_UNIT, LOGIT_UNIT, PermutationAveraging
from bayesian_transformer._layers.config import Wanted
from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._layers.statistics import StatisticsEncoderV2
from bayesian_transformer._layers.uncertainty import TokenHead


class _ChangedError(Exception):
    """A module was replaced, wrapped or hooked, or is in `train()` mode."""


def infer(
    block: Any, x: Tensor, masks: Masks, wanted: Wanted
) -> tuple[Tensor, encoder.Scored | None] | None:
    """For a block in `eval()`. None if it must take its ordinary steps."""
    if wanted.passes or wanted.features or wanted.weights or masks.branched:
        return None
    if not is_plain_inference(x):
        return None
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return None
    try:
        layer, scoring = _layer(block), _scoring(block) if wanted.uncertainty else None
    except (_ChangedError, KeyError):  # A weight that is computed is not among the parameters.
        return None
    given = encoder.Tokens(x, masks.attention, masks.real, masks.causal)
    return encoder_inference(given, layer, scoring)


def _stock(parent: Any, name: str, kind: type) -> Any:
    module = parent._modules[name]
    if type(module) is not kind or module.training or "forward" in module.__dict__:
        raise _ChangedError
    if module._forward_hooks or module._forward_pre_hooks:
        raise _ChangedError
    return module


def _affine(module: Any) -> encoder.Affine:
    return encoder.Affine(module._parameters["weight"], module._parameters["bias"])


def _layer(block: Any) -> encoder.Layer:
    gelu = block.activation is nn.functional.gelu
    if not gelu and block.activation is not nn.functional.relu:
        raise _ChangedError
    for name in ("dropout", "dropout1", "dropout2"):
        if name in block._modules:
            _stock(block, name, nn.Dropout)
    attention = _stock(block, "self_attn", SelfAttention)
    averaging = _stock(attention, "averaging", PermutationAveraging)
    norms = _stock(block, "norm1", nn.LayerNorm), _stock(block, "norm2", nn.LayerNorm)
    config, logits = averaging.config, None
    if (generator := averaging._modules.get("generator")) is not None:
        logits = generator._parameters["logits"].view(generator._shape())
    return encoder.Layer(
        _affine(_stock(attention, "in_proj", nn.Linear)),
        _affine(_stock(attention, "out_proj", nn.Linear)),
        _affine(_stock(block, "linear1", nn.Linear)),
        _affine(_stock(block, "linear2", nn.Linear)),
        _affine(norms[0]),
        _affine(norms[1]),
        (norms[0].eps, norms[1].eps),
        gelu,
        block.norm_first,
        averaging._parameters["position_bias"].view(attention.num_heads, -1) * BIAS_UNIT,
        averaging._buffers["eval_key"],
        logits,
        config.k_permutations,
        config.permutation_spread if logits is None else LOGIT_UNIT,
    )


def _scoring(block: Any) -> encoder.Scoring:
    statistics = _stock(block, "statistics", StatisticsEncoderV2)
    steps = _stock(statistics, "encoder", nn.Sequential)
    norm = _stock(steps, "0", nn.LayerNorm)
    _stock(steps, "2", nn.Dropout)
    from_peaks = _affine(_stock(statistics, "from_peaks", nn.Linear))
    if _stock(steps, "1", nn.GELU).approximate != "none" or from_peaks.bias is not None:
        raise _ChangedError
    return encoder.Scoring(
        block._modules["moments"]._buffers["state"],
        _affine(_stock(statistics, "from_moments", nn.Linear)),
        from_peaks.weight,
        _affine(norm),
        norm.eps,
        _affine(_stock(statistics, "head", nn.Linear)),
        statistics._parameters["log_temperature"],
        _affine(_stock(block, "token_head", TokenHead)),
    )
