"""Optimiser groups."""

from typing import Any

from torch import nn

from bayesian_transformer._common import validate
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer._layers.generator import LearnedPermutationGenerator


def parameter_groups(
    model: nn.Module,
    *,
    lr: float | None = None,
    permutation_lr: float = 0.1,
    bias_lr: float = 0.02,
    weight_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Groups for Adam or AdamW, named "weights", "permutations" and "position_bias".

    The permutation logits and the position bias must move by whole units, which a usual learning
    rate never achieves; they get their own rates, and no weight decay. The other weights get `lr`
    and `weight_decay`, or the optimiser's own where those are None. Frozen parameters and empty
    groups are left out.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    given = {"lr": lr, "weight_decay": weight_decay}
    options = {
        "weights": {key: validate.number(key, x, 0) for key, x in given.items() if x is not None},
        "permutations": {"lr": validate.number("permutation_lr", permutation_lr, 0)},
        "position_bias": {"lr": validate.number("bias_lr", bias_lr, 0)},
    }
    special = {}
    for module in model.modules():
        if isinstance(module, LearnedPermutationGenerator):
            special[module.logits] = "permutations"
        elif isinstance(module, PermutationAveraging):
            special[module.position_bias] = "position_bias"

    groups = []
    for name, settings in options.items():
        trained = (p for p in model.parameters() if p.requires_grad)
        if params := [p for p in trained if special.get(p, "weights") == name]:
            decay = {} if name == "weights" else {"weight_decay": 0.0}
            groups.append({"name": name, "params": params, **settings, **decay})
    return groups
