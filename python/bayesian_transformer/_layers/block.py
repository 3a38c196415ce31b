"""The computation of a Bayesian encoder layer, whatever interface it is given."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesian_transformer._common import distributed
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer._layers.config import BayesianLayerConfig
from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._layers.moments import pass_moments
from bayesian_transformer._layers.pooling import token_peaks
from bayesian_transformer._layers.stage import Stage
from bayesian_transformer._layers.statistics import StatisticsEncoderV2

# Inference keeps no more at once: malloc maps a much larger array afresh, page by page, each call.
_MOST_ACTIVATIONS = 2**22


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The choices of `nn.TransformerEncoderLayer` that a config does not hold."""

    activation: Callable[[Tensor], Tensor] = nn.functional.relu
    layer_norm_eps: float = 1e-5
    batch_first: bool = True
    norm_first: bool = False
    bias: bool = True


class Attended(NamedTuple):
    """The attention's results, before `out_proj`."""

    mean: Tensor  # (B, n, d), as is the variance
    variance: Tensor | None
    passes: Tensor | None  # (B, k, n, d)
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

    def forward(
        self, x: Tensor, masks: Masks, with_variance: bool, with_passes: bool, with_weights: bool
    ) -> Attended:
        projected = Stage(self.in_proj)(x, masks.real).unflatten(2, (3, self.num_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        draw = self.averaging.draw(x.shape[1], masks.real)
        weights = self.averaging.mean_weights(query, key, masks, draw) if with_weights else None
        reduce = "none" if with_passes else "mean_var" if with_variance else "mean"
        queries = masks.real if x.is_cpu else None  # elsewhere a query mask only adds work
        out = self.averaging(query, key, value, masks, reduce, draw, queries)
        if with_passes:
            passes = _merge_heads(out).transpose(0, 1)
            return Attended(*pass_moments(passes), passes, weights)
        if with_variance:
            return Attended(_merge_heads(out[0]), _merge_heads(out[1]), None, weights)
        return Attended(_merge_heads(out), None, None, weights)


def _accept_torch_names(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Or a PyTorch layer's checkpoint, loaded with strict=False, would lose its projections."""
    for name in ("weight", "bias"):
        if f"{prefix}in_proj_{name}" in state:
            state[f"{prefix}in_proj.{name}"] = state.pop(f"{prefix}in_proj_{name}")


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)


def _cleared(x: Tensor, real: Tensor | None) -> Tensor:
    return x if real is None else torch.where(real.unsqueeze(-1), x, 0)


def _folded(x: Tensor) -> Tensor:
    """Fewer tokens with the same maxima. On the CPU, amax is slow down long columns."""
    if x.requires_grad or not x.is_cpu or torch.compiler.is_compiling() or x.shape[1] < 32:
        return x
    whole = x.shape[1] // 8 * 8
    folded = x[:, :whole].unflatten(1, (8, -1)).amax(1)
    return folded if whole == x.shape[1] else torch.cat([folded, x[:, whole:]], dim=1)


class BayesianBlock(VersionedModule):
    """An encoder layer whose attention is the mean of k passes."""

    def __init__(self, config: BayesianLayerConfig, architecture: Architecture) -> None:
        super().__init__()
        assert config.d_ff is not None
        self.config = config
        self.norm_first = architecture.norm_first
        self.activation = architecture.activation
        bias, eps = architecture.bias, architecture.layer_norm_eps
        self.self_attn = SelfAttention(config, architecture)
        self.linear1 = nn.Linear(config.d_model, config.d_ff, bias)
        self.linear2 = nn.Linear(config.d_ff, config.d_model, bias)
        self.norm1 = nn.LayerNorm(config.d_model, eps, bias=bias)
        self.norm2 = nn.LayerNorm(config.d_model, eps, bias=bias)
        self.dropout = nn.Dropout(config.dropout)
        # Without dropout, asking for uncertainty draws no random number that a later layer would.
        self.statistics = StatisticsEncoderV2(config.d_model, 0.0, d_features=config.d_ff)

    def reset_parameters(self) -> None:
        """Restarts the position bias and the permutations. Submodules reset their own weights."""
        super().reset_parameters()
        self.self_attn.averaging.reset_parameters()

    def anneal_temperature(self) -> None:
        """Call once an epoch. With sampled permutations it does nothing."""
        if (generator := self.self_attn.averaging.generator) is not None:
            generator.anneal_temperature()

    def get_auxiliary_losses(self) -> dict[str, Tensor]:
        """Scalars to add to the loss, usually with weight 0.05. They depend on parameters alone."""
        generator = self.self_attn.averaging.generator
        if generator is None:
            return {"permutation_collapse": torch.zeros((), device=self.format_version.device)}
        return {"permutation_collapse": generator.get_regularization_loss()}

    def _check_input(self, name: str, x: Tensor, dims: tuple[int, ...]) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            got = f"has dtype {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise TypeError(f"{name} {got}; expected a floating tensor of embeddings")
        if x.dim() not in dims or x.shape[-1] != self.config.d_model:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected {' or '.join(map(str, dims))} "
                f"dimensions, the last of size d_model = {self.config.d_model}"
            )

    def _run(
        self,
        x: Tensor,
        masks: Masks,
        uncertainty: bool = False,
        passes: bool = False,
        features: bool = False,
        weights: bool = False,
    ) -> dict[str, Any]:
        real = masks.real
        # Where the kernels alone see the tokens, they read no padding and write zeros there.
        to_clear = None if real is None or self._is_all_fused(x) else real
        x = _cleared(x, to_clear)
        if self.training:
            x = distributed.tie(x, self.statistics)
        attention_input = self.norm1(x) if self.norm_first else x
        attended = self.self_attn(attention_input, masks, uncertainty, passes, weights)
        mean, variance, each_pass, mean_weights = attended
        # The mean goes first, so that its dropout does not depend on what else is asked for.
        if not features and self._gains_from_pieces(x):
            hidden, activations = self._in_pieces(x, mean, real, uncertainty)
        else:
            hidden, activations = self._after_attention(x, mean, real)
        out: dict[str, Any] = {"hidden_states": _cleared(hidden, to_clear)}
        if features:
            out["features"] = _cleared(activations, to_clear)
        if passes:
            by_pass = None if real is None else real.unsqueeze(1)
            pass_hidden, pass_activations = self._after_attention(
                x.unsqueeze(1), each_pass, by_pass
            )
            by_pass = None if to_clear is None else by_pass
            out["passes"] = _cleared(pass_hidden, by_pass)
            if features:
                out["pass_features"] = _cleared(pass_activations, by_pass)
        if weights:
            out["attention_weights"] = mean_weights
        if uncertainty:
            peaks = token_peaks(_folded(activations) if to_clear is None else activations, to_clear)
            out.update(self._uncertainty(mean, variance, peaks, real))
        return out

    def _stages(self) -> tuple[Stage, Stage, Stage]:
        """What follows the attention: its projection, and the feed-forward block's two halves."""
        norm1, norm2 = (None, None) if self.norm_first else (self.norm1, self.norm2)
        return (
            Stage(self.self_attn.out_proj, dropout=self.dropout, norm=norm1),
            Stage(self.linear1, relu=self.activation is nn.functional.relu),
            Stage(self.linear2, input_dropout=self.dropout, dropout=self.dropout, norm=norm2),
        )

    def _is_all_fused(self, x: Tensor) -> bool:
        if self.norm_first or self.activation is not nn.functional.relu:
            return False
        return all(stage.fuses(x) for stage in (Stage(self.self_attn.in_proj), *self._stages()))

    def _after_attention(
        self, x: Tensor, attended: Tensor, real: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The layer's output, and the feed-forward block's activations."""
        project, widen, narrow = self._stages()
        x = project(attended, real, residual=x)
        activations = widen(self.norm2(x) if self.norm_first else x, real)
        if not widen.relu:
            activations = self.activation(activations)
        return narrow(activations, real, residual=x), activations

    def _gains_from_pieces(self, x: Tensor) -> bool:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or self.training:
            return False
        assert self.config.d_ff is not None
        return x.shape[:2].numel() * self.config.d_ff > _MOST_ACTIVATIONS and self._is_all_fused(x)

    def _in_pieces(
        self, x: Tensor, attended: Tensor, real: Tensor | None, with_peaks: bool
    ) -> tuple[Tensor, Tensor]:
        """`_after_attention`, a few samples at a time. Only the activations' peaks are kept."""
        size = max(_MOST_ACTIVATIONS // (x.shape[1] * self.linear1.out_features), 1)
        hidden, peaks = [], []
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            piece, activations = self._after_attention(
                x[rows], attended[rows], None if real is None else real[rows]
            )
            hidden.append(piece)
            peaks.append(_folded(activations).amax(1, True) if with_peaks else x.new_empty(0))
            del activations  # so that the next piece reuses its memory
        return torch.cat(hidden), torch.cat(peaks)

    def _uncertainty(
        self, mean: Tensor, variance: Tensor, peaks: Tensor, real: Tensor | None
    ) -> dict[str, Any]:
        """From the moments as `self_attn` gives them: on the CPU, with zeros at padding."""
        if not variance.is_cpu:
            mean, variance = _cleared(mean, real), _cleared(variance, real)
        count = max(mean.shape[1], 1) if real is None else real.sum(1, keepdim=True).clamp(min=1)
        pooled_mean = mean.sum(1, dtype=variance.dtype) / count
        pooled_variance = variance.sum(1) / count
        epistemic = pooled_variance.mean(1)
        aleatoric = self.statistics._encode(pooled_mean, pooled_variance, peaks)["uncertainty"]
        return {
            "epistemic_uncertainty": epistemic,
            "aleatoric_uncertainty": aleatoric,
            "token_uncertainty": variance.mean(2),
            "uncertainty": {
                "total": epistemic + aleatoric,
                "epistemic": epistemic,
                "aleatoric": aleatoric,
            },
        }
