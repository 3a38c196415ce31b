"""Optimiser groups."""

from typing import Any

from torch import nn

from bayesian_transformer._common import validate
from bayesian_transformer._layers.averaging import BIAS_UNIT, PermutationAveraging
from bayesian_transformer._layers.generator import LearnedPermutationGenerator

_ADAM_EPS = 1e-8


def parameter_groups(
    model: nn.Module,
    *,
    lr: float | None = None,
    permutation_lr: float = 0.1,
    bias_lr: float = 0.02,
    weight_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Groups for Adam or AdamW, named "weights", "permutations" and "position_bias".

    The permutation logits and the position bias get their own rates, in units of a logit, and no
    weight decay. The other weights get `lr` and `weight_decay`, or the optimiser's own where those
    are None. Frozen parameters and empty groups are left out.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    given = {"lr": lr, "weight_decay": weight_decay}
    settings = {key: validate.number(key, x, 0) for key, x in given.items() if x is not None}
    rates = {
        "permutations": validate.number("permutation_lr", permutation_lr, 0),
        "position_bias": validate.number("bias_lr", bias_lr, 0),
    }
    kinds = {}
    for module in model.modules():
        if isinstance(module, LearnedPermutationGenerator):
            kinds[module.logits] = ("permutations", module._unit)
        elif isinstance(module, PermutationAveraging):
            kinds[module.position_bias] = ("position_bias", BIAS_UNIT)

    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"name": "weights", "params": [p for p in trained if p not in kinds], **settings}]
    for name, unit in sorted(set(kinds.values())):
        params = [p for p in trained if kinds.get(p) == (name, unit)]
        # A larger unit means a smaller gradient, which Adam's epsilon must not outweigh.
        own = {"lr": rates[name] / unit, "eps": _ADAM_EPS / unit**2, "weight_decay": 0.0}
        groups.append({"name": name, "params": params, **own})
    return [group for group in groups if group["params"]]
