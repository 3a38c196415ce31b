"""Attention averaged over token orders: the position bias, and where the orders come from."""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bayes_kernels import linear_assignment, permuted_attention
from bayesian_transformer._common import distributed
from bayesian_transformer._layers import fixed_noise
from bayesian_transformer._layers.config import BayesianLayerConfig
from bayesian_transformer._layers.generator import LearnedPermutationGenerator
from bayesian_transformer._layers.masks import Masks

_BIAS_PEAK = 6.0
_MOST_REMEMBERED_LOGITS = 2**16


class Draw(NamedTuple):
    """The orders of one step, as `permuted_attention` takes them."""

    positions: Tensor
    ranks: Tensor | None
    relaxed: Tensor | None


class PermutationAveraging(nn.Module):
    """Takes projected queries, keys and values, so that any attention module can hold one."""

    eval_key: Tensor

    def __init__(self, config: BayesianLayerConfig) -> None:
        super().__init__()
        self.config = config
        self.dropout_p = config.dropout
        self.position_bias = nn.Parameter(torch.empty(config.n_heads, 2 * config.radius + 1))
        self.register_buffer("eval_key", torch.empty(4))
        self.generator = None
        if config.use_learned_permutations:
            self.generator = LearnedPermutationGenerator(
                config.n_positions, config.k_permutations, config.perm_temperature
            )
            self.generator._spread = config.permutation_spread
        self.reset_parameters()

    def reset_parameters(self) -> None:
        distributed.assign(
            self.position_bias, _peaked_bias(self.config.n_heads, self.config.radius)
        )
        self.eval_key.random_(256)
        if self.generator is not None:
            self.generator.reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        masks: Masks,
        reduce: str = "mean",
        draw: Draw | None = None,
        query_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """(B, H, n, d) inputs to the result of `permuted_attention`."""
        positions, ranks, relaxed = self.draw(query.shape[2], masks.real) if draw is None else draw
        return permuted_attention(  # type: ignore[call-overload]
            query,
            key,
            value,
            positions,
            self.position_bias,
            masks.attention,
            self.dropout_p if self.training else 0.0,
            masks.causal,
            reduce=reduce,
            relaxed=relaxed,
            ranks=ranks,
            query_mask=query_mask,
        )

    @torch.no_grad()
    def mean_weights(self, query: Tensor, key: Tensor, masks: Masks, draw: Draw) -> Tensor:
        """(B, H, n, n), before dropout: what the passes make of one-hot values, d at a time."""
        n, d = query.shape[2:]
        one_hot = torch.eye(n, n + d, dtype=query.dtype, device=query.device)
        rest = (draw.positions, self.position_bias, masks.attention, 0.0, masks.causal)
        values = (one_hot[:, start : start + d] for start in range(0, max(n, 1), d))
        parts = [
            permuted_attention(query, key, value.expand_as(query), *rest, query_mask=masks.real)
            for value in values
        ]
        return torch.cat(parts, dim=3)[..., :n]

    def draw(self, n: int, real: Tensor | None) -> Draw:
        """The batch shares one draw."""
        index = torch.arange(n, device=self.eval_key.device)
        if self.generator is None:
            sort_keys, relaxed = self._jittered(n), None
        else:
            slots, relaxed = self._block_slots(self.generator)
            size = self.config.n_positions
            sort_keys = index // size * size + slots[:, index % size]
        rank_in_slot = sort_keys.argsort(dim=1, stable=True).to(index.device)
        slot_of_rank = torch.zeros_like(rank_in_slot).scatter(
            1, rank_in_slot, index.expand_as(rank_in_slot)
        )
        if real is None:
            return Draw(slot_of_rank, None, relaxed)

        # A shorter sample keeps the relative order of the ranks that it has. Padding goes last.
        seen, lengths = real.cumsum(1), real.sum(1, keepdim=True)
        closed_up = (rank_in_slot.unsqueeze(1) < lengths).cumsum(2) - 1
        of_real = closed_up.gather(2, slot_of_rank[:, (seen - 1).clamp(min=0)])
        positions = torch.where(real, of_real, lengths + index - seen)
        return Draw(positions, torch.where(real, seen - 1, -1), relaxed)

    def _jittered(self, n: int) -> Tensor:
        if self.training:
            key = fixed_noise.fresh_key(self.eval_key.device, distributed.rank())
        else:
            key = fixed_noise.key_from_bytes(self.eval_key)
        noise = fixed_noise.normal(key, self.config.k_permutations, n)
        spread = self.config.permutation_spread
        return (
            noise if spread == math.inf else torch.arange(n, device=noise.device) + spread * noise
        )

    def _block_slots(self, generator: LearnedPermutationGenerator) -> tuple[Tensor, Tensor | None]:
        """Each rank's slot within a block, (k, N), and the matrices that carry its gradient."""
        if not self.training:
            return _fixed_slots(generator.logits.detach().float(), self.eval_key), None
        drawn = generator(1, hard=True)[:, 0]
        slots = drawn.argmax(2)
        return slots, drawn.gather(2, slots.unsqueeze(1).expand_as(drawn))  # P @ P.detach().mT


def _fixed_slots(logits: Tensor, eval_key: Tensor) -> Tensor:
    """The slots of `eval()`. On the CPU they are remembered by content, so never stale."""
    small = logits.is_cpu and logits.numel() <= _MOST_REMEMBERED_LOGITS
    if small and not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):  # torch.func may hide the values
            # A copy, since numpy() pins its storage, which FSDP must be able to free.
            content = logits.clone().numpy().tobytes(), logits.shape, tuple(eval_key.tolist())
            return torch.from_numpy(_remembered_slots(*content))
    return _match(logits, eval_key)


@functools.lru_cache(maxsize=64)
def _remembered_slots(logits: bytes, shape: torch.Size, eval_key: tuple[float, ...]) -> np.ndarray:
    values = torch.frombuffer(bytearray(logits), dtype=torch.float32).view(shape)
    return _match(values, torch.tensor(eval_key, device="cpu")).numpy()


def _match(logits: Tensor, eval_key: Tensor) -> Tensor:
    noise = fixed_noise.gumbel(fixed_noise.key_from_bytes(eval_key), *logits.shape)
    return linear_assignment(logits + noise, maximize=True, check=False)


def _peaked_bias(heads: int, radius: int) -> Tensor:
    """Head by head, a peak at offset -1, +1, -2, ...: without one, every pass is the same."""
    turn = torch.arange(heads) % max(2 * radius, 1)
    offsets = (turn // 2 + 1) * (2 * (turn % 2) - 1)
    return _BIAS_PEAK * (torch.arange(-radius, radius + 1) == offsets.unsqueeze(1))
