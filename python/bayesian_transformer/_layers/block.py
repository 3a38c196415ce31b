"""The computation of a Bayesian encoder layer, whatever interface it is given."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import (
    Batch,
    PassMoments,
    distance_scores,
    encoder,
    in_pieces,
    observe,
    pass_summary,
    zero_padding,
)
from bayesian_transformer._common import distributed
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers import shortcut
from bayesian_transformer._layers.attention import SelfAttention
from bayesian_transformer._layers.config import Architecture, BayesianLayerConfig, Wanted
from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._layers.moments import pass_moments
from bayesian_transformer._layers.stage import Stage, is_stock
from bayesian_transformer._layers.statistics import StatisticsEncoderV2
from bayesian_transformer._layers.uncertainty import RunningMoments, TokenHead

_BY_PASS = {"hidden_states": "passes", "features": "pass_features"}


def _named(x: encoder.Scored) -> dict[str, Any]:
    return {
        "spread": x.spread,
        "token_spread": x.token_spread,
        "token_uncertainty": x.token_total,
        "epistemic_uncertainty": x.distance,
        "aleatoric_uncertainty": x.estimate,
        "uncertainty": {"total": x.total, "epistemic": x.distance, "aleatoric": x.estimate},
        "token_aleatoric": x.token_estimate,
    }


class BayesianBlock(VersionedModule):
    """An encoder layer whose attention is the mean of k passes.

    It has an attention half and a feed-forward half. A subclass may replace the second.
    """

    _FORMAT_VERSION = 2  # 1 had no running moments and no token head
    _narrows = True  # whether the feed-forward half comes back to d_model, by linear2 and norm2

    def __init__(self, config: BayesianLayerConfig, architecture: Architecture) -> None:
        super().__init__()
        assert config.d_ff is not None
        self.config = config
        self.norm_first = architecture.norm_first
        self.activation = architecture.activation
        bias, eps = architecture.bias, architecture.layer_norm_eps
        self.self_attn = SelfAttention(config, architecture)
        self.linear1 = nn.Linear(config.d_model, config.d_ff, bias)
        if self._narrows:  # Stored optimisers know the weights by this order.
            self.linear2 = nn.Linear(config.d_ff, config.d_model, bias)
        self.norm1 = nn.LayerNorm(config.d_model, eps, bias=bias)
        if self._narrows:
            self.norm2 = nn.LayerNorm(config.d_model, eps, bias=bias)
        self.dropout = nn.Dropout(config.dropout)
        # It serves the residual branches too, unless `from_torch` gives those their own.
        self.dropout1: nn.Module | None = None
        self.dropout2: nn.Module | None = None
        # Without dropout, asking for uncertainty draws no random number that a later layer would.
        self.statistics = StatisticsEncoderV2(
            config.d_model, 0.0, d_features=config.d_ff, width=config.loss_head_width
        )
        nn.init.zeros_(self.statistics.head.weight)
        nn.init.zeros_(self.statistics.head.bias)
        self.token_head = TokenHead(config.d_model)
        self.moments = RunningMoments(config.d_model)

    def reset_parameters(self) -> None:
        """Restarts the position bias, the permutations and the running moments."""
        super().reset_parameters()
        self.self_attn.averaging.reset_parameters()
        self.moments.reset_parameters()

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

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        if (head := state.get(f"{prefix}statistics.head.weight")) is not None and head.dim() == 2:
            self.config = dataclasses.replace(self.config, loss_head_width=head.shape[1])
        if f"{prefix}self_attn.in_proj_weight" in state:  # PyTorch's layer, which has no bias
            own = self.state_dict(prefix=prefix)
            for name in ("self_attn.averaging.position_bias", "moments.state"):
                state.setdefault(prefix + name, torch.zeros_like(own[prefix + name]))
        if (
            version < 2
            and (trained := state.get(f"{prefix}statistics.log_temperature")) is not None
        ):
            state[f"{prefix}moments.state"] = self.moments.for_stored_head(trained)
            for name, weight in self.token_head.named_parameters(f"{prefix}token_head"):
                state[name] = trained.new_zeros(weight.shape)

    def _check_input(self, name: str, x: Tensor, dims: tuple[int, ...]) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            got = f"has dtype {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise TypeError(f"{name} {got}; expected a floating tensor of embeddings")
        if x.dim() not in dims or x.shape[-1] != self.config.d_model:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected {' or '.join(map(str, dims))} "
                f"dimensions, the last of size d_model = {self.config.d_model}"
            )

    def _run(self, x: Tensor, masks: Masks, wanted: Wanted) -> dict[str, Any]:
        """The forward pass of (B, n, d_model) tokens. Padding may hold anything, and ends as 0."""
        real = masks.real
        if self.training:
            x = distributed.tie(x, self.statistics, self.token_head)
        elif self._narrows and (found := shortcut.infer(self, x, masks, wanted)):
            return {"hidden_states": found[0]} | (_named(found[1]) if found[1] else {})
        if self.norm_first and is_stock(self.self_attn, SelfAttention):
            attended = self.self_attn(x, masks, wanted, self.norm1)
        else:  # Whatever watches the attention sees its own input.
            normed = self.norm1(zero_padding(x, real)) if self.norm_first else x
            attended = self.self_attn(normed, masks, wanted)
        out: dict[str, Any] = (
            self._after_passes(x, attended.tokens, real, wanted)
            if wanted.passes
            else self._after_attention(x, attended.tokens, attended.moments, real, wanted)
        )
        batch = Batch(self.moments.state, out.pop("tokens", out["hidden_states"]), real, None, None)
        if wanted.weights:
            out["attention_weights"] = attended.weights
        if wanted.uncertainty:
            batch = self._add_uncertainty(out, batch)
        if self.training:
            observe(batch, distributed.is_sharded(self))
        return out

    def _attention_half(self, x: Tensor, attended: Tensor, real: Tensor | None) -> Tensor:
        """What is left of it after `self_attn`."""
        return self._projection()(attended, real, residual=x)

    def _feed_forward_half(
        self, x: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        """`hidden_states` and the `features`; and the `tokens` to score, if those are others."""
        widen, narrow = self._feed_forward_stages()
        features = widen(x, real)
        if not (widen.relu or widen.gelu):
            features = self.activation(features)
            if wanted.features or wanted.uncertainty:
                features = zero_padding(features, real)
        return {"hidden_states": narrow(features, real, residual=x), "features": features}

    def _summary(
        self, moments: PassMoments, features: Tensor, real: Tensor | None
    ) -> dict[str, Tensor]:
        mean, variance, by_token = moments
        return pass_summary(mean, variance, features, real, by_token=by_token)._asdict()

    def _after_attention(
        self,
        x: Tensor,
        mean: Tensor,
        moments: PassMoments | None,
        real: Tensor | None,
        wanted: Wanted,
    ) -> dict[str, Tensor]:
        def halves(x: Tensor, mean: Tensor, real: Any, *parts: Any) -> dict[str, Tensor]:
            out = self._feed_forward_half(self._attention_half(x, mean, real), real, wanted)
            features = out["features"] if wanted.features else out.pop("features")
            return out | self._summary(PassMoments(*parts), features, real) if parts else out

        tensors: Any = x, mean, real, *(moments or ())
        # Pieces would change dropout's masks and show to hooks; kept features gain nothing.
        if self.training or wanted.features or not self._is_token_wise():
            return halves(*tensors)
        return in_pieces(halves, self.linear1.out_features, *tensors)

    def _after_passes(
        self, x: Tensor, passes: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        """The (k, B, n, d_model) passes go on as one batch, and come out as (B, k, ...)."""
        mean, variance = pass_moments(passes.transpose(0, 1))
        # The mean goes first, so that its dropout does not depend on what else is asked for.
        of_mean = self._after_attention(
            x, mean, PassMoments(mean, variance) if wanted.uncertainty else None, real, wanted
        )
        k, batch = passes.shape[:2]
        real, wanted = None if real is None else real.repeat(k, 1), Wanted(features=wanted.features)
        out = self._after_attention(x.repeat(k, 1, 1), passes.flatten(0, 1), None, real, wanted)
        return of_mean | {
            theirs: out[name].unflatten(0, (k, batch)).transpose(0, 1).contiguous()
            for name, theirs in _BY_PASS.items()
            if name in out
        }

    def _add_uncertainty(self, out: dict[str, Any], batch: Batch) -> Batch:
        """Turns the summary in `out` into scores. Returns the batch with the heads' estimates."""
        aleatoric = self.statistics._encode(out.pop("moments"), out.pop("peaks"))["uncertainty"]
        by_token = self.token_head(batch.tokens, batch.mask)
        batch = batch._replace(estimate=aleatoric, token_estimate=by_token)
        spreads = out["spread"], out["token_spread"]
        out |= _named(encoder.Scored(*spreads, aleatoric, by_token, *distance_scores(batch)))
        if not self.training:
            return batch
        # Only a loss on a head moves these two from 0, and until then its estimates do not count.
        return batch._replace(
            estimate=aleatoric * (self.statistics.log_temperature != 0),
            token_estimate=by_token * (self.token_head.bias != 0),
        )

    def _projection(self) -> Stage:
        norm = None if self.norm_first else self.norm1
        dropout = self.dropout if self.dropout1 is None else self.dropout1
        return Stage(self.self_attn.out_proj, dropout=dropout, norm=norm)

    def _feed_forward_stages(self) -> tuple[Stage, ...]:
        first, norm = (self.norm2, None) if self.norm_first else (None, self.norm2)
        relu, gelu = self.activation is nn.functional.relu, self.activation is nn.functional.gelu
        dropout = self.dropout if self.dropout2 is None else self.dropout2
        return (
            Stage(self.linear1, relu=relu, gelu=gelu, input_norm=first),
            Stage(self.linear2, input_dropout=self.dropout, dropout=dropout, norm=norm),
        )

    def _is_token_wise(self) -> bool:
        """Whether all that follows `self_attn` is stages that take tokens one by one."""
        if self.activation is not nn.functional.relu and self.activation is not nn.functional.gelu:
            return False
        return all(x.is_token_wise() for x in (self._projection(), *self._feed_forward_stages()))
