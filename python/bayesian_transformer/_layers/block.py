"""The computation of a Bayesian encoder layer, whatever interface it is given."""

from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import in_pieces, token_peaks, zero_padding
from bayesian_transformer._common import distributed
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers.attention import Attended, SelfAttention
from bayesian_transformer._layers.config import Architecture, BayesianLayerConfig, Wanted
from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._layers.stage import Stage
from bayesian_transformer._layers.statistics import StatisticsEncoderV2
from bayesian_transformer._layers.uncertainty import summarise

_BY_PASS = {"hidden_states": "passes", "features": "pass_features"}


class BayesianBlock(VersionedModule):
    """An encoder layer whose attention is the mean of k passes.

    It has an attention half and a feed-forward half. A subclass may replace the second.
    """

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

    def _run(self, x: Tensor, masks: Masks, wanted: Wanted) -> dict[str, Any]:
        """The forward pass of (B, n, d_model) tokens. Padding may hold anything, and ends as 0."""
        real = masks.real
        if self.training:
            x = distributed.tie(x, self.statistics)
        tokens = self.norm1(zero_padding(x, real)) if self.norm_first else x
        attended = self.self_attn(tokens, masks, wanted)
        # The mean goes first, so that its dropout does not depend on what else is asked for.
        out: dict[str, Any] = self._after_attention(x, attended.mean, real, wanted)
        if wanted.passes:
            out |= self._after_each_pass(x, attended.passes, real, wanted)
        if wanted.weights:
            out["attention_weights"] = attended.weights
        if wanted.uncertainty:
            out |= self._uncertainty(attended, out.pop("peaks"), real)
        return out

    def _attention_half(self, x: Tensor, attended: Tensor, real: Tensor | None) -> Tensor:
        """What is left of it after `self_attn`."""
        return self._projection()(attended, real, residual=x)

    def _feed_forward_half(
        self, x: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        """`hidden_states`; on request the activations, and their `peaks` for the uncertainty."""
        widen, narrow = self._feed_forward_stages()
        features = widen(self.norm2(x) if self.norm_first else x, real)
        if not widen.relu:
            features = self.activation(features)
            if wanted.features or wanted.uncertainty:
                features = zero_padding(features, real)
        out = {"hidden_states": narrow(features, real, residual=x)}
        if wanted.features:
            out["features"] = features
        if wanted.uncertainty:
            out["peaks"] = token_peaks(features)
        return out

    def _uncertainty(
        self, attended: Attended, peaks: Tensor, real: Tensor | None
    ) -> dict[str, Any]:
        assert attended.variance is not None
        return summarise(self.statistics, attended.mean, attended.variance, peaks, real)

    def _after_attention(
        self, x: Tensor, attended: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        def halves(x: Tensor, attended: Tensor, real: Tensor | None) -> dict[str, Tensor]:
            return self._feed_forward_half(self._attention_half(x, attended, real), real, wanted)

        # Pieces would change dropout's masks and show to hooks; kept features gain nothing.
        if self.training or wanted.features or not self._is_token_wise():
            return halves(x, attended, real)
        return in_pieces(halves, self.linear1.out_features, x, attended, real)

    def _after_each_pass(
        self, x: Tensor, passes: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        """The (k, B, n, d_model) passes go on as one batch, and come out as (B, k, ...)."""
        k, batch = passes.shape[:2]
        real, wanted = None if real is None else real.repeat(k, 1), Wanted(features=wanted.features)
        out = self._after_attention(x.repeat(k, 1, 1), passes.flatten(0, 1), real, wanted)
        return {
            _BY_PASS[name]: y.unflatten(0, (k, batch)).transpose(0, 1).contiguous()
            for name, y in out.items()
        }

    def _projection(self) -> Stage:
        norm = None if self.norm_first else self.norm1
        return Stage(self.self_attn.out_proj, dropout=self.dropout, norm=norm)

    def _feed_forward_stages(self) -> tuple[Stage, ...]:
        norm = None if self.norm_first else self.norm2
        return (
            Stage(self.linear1, relu=self.activation is nn.functional.relu),
            Stage(self.linear2, input_dropout=self.dropout, dropout=self.dropout, norm=norm),
        )

    def _is_token_wise(self) -> bool:
        """Whether all that follows `self_attn` is stages that take tokens one by one."""
        if self.norm_first or self.activation is not nn.functional.relu:
            return False
        return all(x.is_token_wise() for x in (self._projection(), *self._feed_forward_stages()))
