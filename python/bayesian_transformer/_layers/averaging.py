"""Attention averaged over token orders: the position bias, and where the orders come from."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayes_kernels import permuted_attention
from bayes_kernels._private import (
    attention_moments,
    attention_weights,
    jittered_orders,
    learned_orders,
    matched_orders,
)
from bayesian_transformer._common import distributed
from bayesian_transformer._common.units import from_units
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers.config import BayesianLayerConfig
from bayesian_transformer._layers.generator import LearnedPermutationGenerator
from bayesian_transformer._layers.masks import Masks

_BIAS_PEAK = 6.0
# The parameters hold the bias and the logits in these units. Stored states rely on the values.
# The parameters are also flat, since nn.Transformer and its like initialise every matrix anew.
BIAS_UNIT, LOGIT_UNIT = 32.0, 64.0


class Draw(NamedTuple):
    """The orders of one step, as `permuted_attention` takes them."""

    positions: Tensor
    ranks: Tensor | None = None
    relaxed: Tensor | None = None


class PermutationAveraging(VersionedModule):
    """Takes projected queries, keys and values, so that any attention module can hold one."""

    eval_key: Tensor
    spread: Tensor  # the bits of a float64, which no cast rounds
    _FORMAT_VERSION = 2  # 1 had no version of its own, no spread, and matrices in units of 1

    def __init__(self, config: BayesianLayerConfig) -> None:
        super().__init__()
        self.config = config
        self.dropout_p = config.dropout
        self.position_bias = nn.Parameter(torch.empty(config.n_heads * (2 * config.radius + 1)))
        self.register_buffer("eval_key", torch.empty(4))
        self.register_buffer("spread", torch.empty(1, dtype=torch.int64))
        self.generator = None
        if config.use_learned_permutations:
            self.generator = LearnedPermutationGenerator(
                config.n_positions, config.k_permutations, config.perm_temperature
            )
            self.generator._spread = config.permutation_spread
            self.generator._unit = LOGIT_UNIT
            self.generator.logits = nn.Parameter(self.generator.logits.detach().flatten())
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.set_peaks(_BIAS_PEAK)
        self.eval_key.random_(256)
        self.spread.copy_(self._own_spread())
        if self.generator is not None:
            self.generator.reset_parameters()

    def set_peaks(self, height: float) -> None:
        """Head by head, a peak at offset -1, +1, -2, ...: without one, every pass is the same."""
        radius = self.config.radius
        turn = torch.arange(self.config.n_heads) % max(2 * radius, 1)
        offsets = (turn // 2 + 1) * (2 * (turn % 2) - 1)
        peaks = torch.arange(-radius, radius + 1) == offsets.unsqueeze(1)
        distributed.assign(self.position_bias, peaks.flatten() * (height / BIAS_UNIT))

    def scaled_bias(self) -> Tensor:
        """(H, 2R + 1), as it is added to the scores."""
        return from_units(self.position_bias, BIAS_UNIT).view(self.config.n_heads, -1)

    def _scaled(self) -> Iterator[tuple[str, Tensor, tuple[int, ...], float]]:
        """The name, the parameter, the shape that it stands for, and its unit."""
        shape = self.config.n_heads, 2 * self.config.radius + 1
        yield "position_bias", self.position_bias, shape, BIAS_UNIT
        if self.generator is not None:
            yield "generator.logits", self.generator.logits, self.generator._shape(), LOGIT_UNIT

    def expect_version_1(self) -> None:
        """For a loader that fills in a model on the meta device, and then loads its state dict."""
        for _, weight, shape, _ in self._scaled():
            if weight.is_meta:
                weight.data = weight.data.view(shape)

    def _stored_version(self, state: dict[str, Any], prefix: str) -> int:
        first = f"{prefix}eval_key" in state and f"{prefix}format_version" not in state
        return 1 if first else super()._stored_version(state, prefix)

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        for name, weight, shape, unit in self._scaled():
            if weight.dim() > 1:  # see `expect_version_1`
                weight.data = weight.data.flatten()
            # A tensor with its axes is in units of 1: version 1's, or a generator's by itself.
            if (stored := state.get(prefix + name)) is not None and stored.shape == shape:
                state[prefix + name] = stored.flatten() / unit
        stored, own = state.get(f"{prefix}spread"), self._own_spread()
        if stored is not None and not stored.is_meta and self.generator is None:
            if not torch.equal(stored.cpu(), own):
                raise ValueError(
                    f"the saved layer samples its orders with permutation_spread="
                    f"{stored.cpu().view(torch.float64).item()}, and this one with "
                    f"{self.config.permutation_spread}; expected the same"
                )
        elif version < 2:
            state[f"{prefix}spread"] = own

    def _own_spread(self) -> Tensor:
        spread = self.config.permutation_spread
        return torch.tensor([spread], dtype=torch.float64, device="cpu").view(torch.int64)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        masks: Masks,
        reduce: str = "mean",
        draw: Draw | None = None,
        query_mask: Tensor | None = None,
        dropout_p: float | None = None,
    ) -> Any:
        """(B, H, n, d) inputs to the result of `permuted_attention`, or of `attention_moments`."""
        positions, ranks, relaxed = (
            self.draw(query.shape[0], query.shape[2], masks) if draw is None else draw
        )
        if dropout_p is None:
            dropout_p = self.dropout_p if self.training else 0.0
        attend: Any = attention_moments
        if reduce != "moments":
            attend = functools.partial(permuted_attention, reduce=reduce)
        return attend(
            query,
            key,
            value,
            positions,
            self.scaled_bias(),
            masks.attention,
            dropout_p,
            masks.causal,
            relaxed=relaxed,
            ranks=ranks,
            query_mask=query_mask,
        )

    def mean_weights(self, query: Tensor, key: Tensor, masks: Masks, draw: Draw) -> Tensor:
        """(B, H, n, n), before dropout."""
        rest = (draw.positions, self.scaled_bias(), masks.attention, masks.causal, masks.real)
        return attention_weights(query, key, *rest)

    def draw(self, batch: int, n: int, masks: Masks) -> Draw:
        """The batch shares one draw: a fresh one in training, and always the same in `eval()`."""
        k, real = self.config.k_permutations, masks.real
        if masks.branched:
            samples = batch // k
            each = self.draw(samples, n, Masks(real=None if real is None else real[:samples]))
            return Draw(each.positions.expand(k, samples, n).reshape(1, batch, n))
        if self.generator is None:
            key = distributed.own_key(self.eval_key.device) if self.training else self.eval_key
            return Draw(jittered_orders(key, k, self.config.permutation_spread, n, real).positions)
        if not self.training:
            logits = self.generator.logits.view(self.generator._shape())
            return Draw(matched_orders(logits, self.eval_key, n, real, unit=LOGIT_UNIT).positions)
        key = distributed.own_key(self.eval_key.device)
        positions, ranks, relaxed = learned_orders(
            self.generator.scores(), key, self.generator.tau, n, real
        )
        return Draw(positions, ranks.expand(batch, n), relaxed)
