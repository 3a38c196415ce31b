"""Self-attention, from the tokens to the mean of the passes."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from bayes_kernels._private import PassMoments
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer._layers.config import Architecture, BayesianLayerConfig, Wanted
from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._layers.stage import Stage


class Attended(NamedTuple):
    """The attention's results before `out_proj`, with zeros at padding."""

    tokens: Tensor  # the passes, (k, B, n, d), if they are wanted; or else their mean, (B, n, d)
    moments: PassMoments | None  # beside the mean
    weights: Tensor | None  # (B, H, n, n)


class SelfAttention(nn.Module):
    def __init__(self, config: BayesianLayerConfig, architecture: Architecture) -> None:
        super().__init__()
        self.num_heads = config.n_heads
        self.batch_first = architecture.batch_first  # nn.TransformerEncoder reads it here
        self.in_proj = nn.Linear(config.d_model, 3 * config.d_model, architecture.bias)
        self.out_proj = nn.Linear(config.d_model, config.d_model, architecture.bias)
        self.averaging = PermutationAveraging(config)
        # As nn.MultiheadAttention starts.
        nn.init.xavier_uniform_(self.in_proj.weight)
        if architecture.bias:
            nn.init.zeros_(self.in_proj.bias)
            nn.init.zeros_(self.out_proj.bias)
        self.register_load_state_dict_pre_hook(_accept_torch_names)

    # An nn.TransformerEncoder that was built on PyTorch's layers still looks these up.
    @property
    def in_proj_weight(self) -> Tensor:
        return self.in_proj.weight

    @property
    def in_proj_bias(self) -> Tensor | None:
        return self.in_proj.bias

    def forward(self, x: Tensor, masks: Masks, wanted: Wanted, norm: Any = None) -> Attended:
        """`norm` is a module that x goes through first."""
        projected = Stage(self.in_proj, input_norm=norm)(x, masks.real)
        projected = projected.unflatten(2, (3, self.num_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        draw = self.averaging.draw(x.shape[0], x.shape[1], masks)
        weights = self.averaging.mean_weights(query, key, masks, draw) if wanted.weights else None
        reduce = "none" if wanted.passes else "moments" if wanted.uncertainty else "mean"
        out = self.averaging(query, key, value, masks, reduce, draw, masks.real)
        if reduce == "moments":
            return Attended(out[0], out[1], weights)
        return Attended(_merge_heads(out), None, weights)


def _accept_torch_names(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Or a PyTorch layer's checkpoint, loaded with strict=False, would lose its projections."""
    for name in ("weight", "bias"):
        if f"{prefix}in_proj_{name}" in state:
            state[f"{prefix}in_proj.{name}"] = state.pop(f"{prefix}in_proj_{name}")


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)
