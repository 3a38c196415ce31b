"""Permutations learned with Gumbel-Sinkhorn (Mena et al., 2018)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels import sinkhorn
from bayes_kernels._private import keyed_gumbel_sinkhorn
from bayesian_transformer._common import distributed, validate
from bayesian_transformer._common.units import from_units
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._common.wide import WideBuffers, wide_scalar
from bayesian_transformer._layers.config import check_order_logits

# The share of tokens that two passes place alike, above which the regulariser acts.
_COLLAPSE = 0.9
# Near collapse, Sinkhorn at this temperature matches how often hard samples take each slot.
_MARGINAL_TAU = 0.7
_SHORTEST = 8  # the shortest sequence whose passes the regulariser keeps apart


class LearnedPermutationGenerator(VersionedModule, WideBuffers):
    """k distributions over permutations of `n_positions` tokens, which start uniform.

    `scores()[m, i, s]` is the logit of putting token i in slot s in pass m. By itself, a generator
    wants an Adam rate near 0.1, as `parameter_groups` gives it.
    """

    tau: Tensor

    def __init__(
        self,
        n_positions: int,
        k_permutations: int,
        temperature: float = 1.0,
        min_temperature: float = 0.3,
        anneal_rate: float = 0.03,
    ) -> None:
        super().__init__()
        self.n_positions = validate.count("n_positions", n_positions)
        self.k_permutations = validate.count("k_permutations", k_permutations)
        check_order_logits(self.k_permutations, self.n_positions)
        self.min_temperature = validate.positive("min_temperature", min_temperature)
        self.anneal_rate = validate.number("anneal_rate", anneal_rate, 0)
        self._first_temperature = validate.positive("temperature", temperature)
        self._spread = math.inf  # a layer starts its generator near the true order
        self._unit = 1.0  # of `logits`; a layer makes it larger, and them flat
        self.logits = nn.Parameter(torch.zeros(k_permutations, n_positions, n_positions))
        self.register_buffer("tau", wide_scalar(self._first_temperature))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        index = torch.arange(self.n_positions, device=self.tau.device)
        logits = -(index - index.unsqueeze(1)).abs() / max(self._spread, 0.01)
        logits = logits.expand(self._shape()).reshape(self.logits.shape)
        distributed.assign(self.logits, logits / self._unit)
        self.tau.fill_(self._first_temperature)

    @property
    def temperature(self) -> float:
        return self.tau.item()

    @temperature.setter
    def temperature(self, value: float) -> None:
        self.tau.fill_(validate.positive("temperature", value))

    def scores(self) -> Tensor:
        return from_units(distributed.whole(self.logits), self._unit).view(self._shape())

    def _shape(self) -> tuple[int, int, int]:
        return self.k_permutations, self.n_positions, self.n_positions

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        validate.stored_positive(state, f"{prefix}tau", "temperature, tau,")

    def forward(self, batch_size: int = 1, hard: bool = True) -> Tensor:
        """(k, batch_size, n, n) independent samples. Hard ones have the soft ones' gradient."""
        count = validate.count("batch_size", batch_size, 0)
        key = distributed.own_key(self.tau.device)
        # A copy of the temperature, which annealing or DDP may write to before the backward pass.
        drawn = keyed_gumbel_sinkhorn(self.scores(), key, count, self.tau.clone(), hard)
        return drawn.transpose(0, 1).contiguous()

    def anneal_temperature(self) -> None:
        """Multiplies the temperature by exp(-anneal_rate), down to the minimum."""
        floor = min(self.min_temperature, self.temperature)
        self.temperature = max(floor, self.temperature * math.exp(-self.anneal_rate))

    def _overlap(self) -> Tensor:
        """For each token, roughly the chance that two different passes put it in the same slot."""
        marginals = sinkhorn(self.scores().float(), tau=_MARGINAL_TAU)
        pairs = self.k_permutations * (self.k_permutations - 1)
        shared = marginals.sum(0).square() - marginals.square().sum(0)
        return shared.sum(1) / max(pairs, 1)

    def get_regularization_loss(self) -> Tensor:
        """Zero until the passes are about to collapse into one, and 1 when they have.

        A penalty on any overlap would scatter tokens that ought to stay near their place.
        """
        # Over every length, or ranks that no sequence reaches could hold all the diversity.
        lengths = torch.arange(1, self.n_positions + 1, device=self.tau.device)
        overlap = (self._overlap().cumsum(0) / lengths)[min(_SHORTEST, self.n_positions) - 1 :]
        return ((overlap - _COLLAPSE).relu() / (1 - _COLLAPSE)).square().mean()

    @torch.no_grad()
    def get_permutation_quality_metrics(self) -> dict[str, float]:
        """`hardness`: the mean largest entry in a row of the noise-free soft matrices.

        `diversity`: the share of tokens that two passes place differently (0 when k = 1).
        """
        soft = sinkhorn(self.scores().float(), tau=self.temperature)
        return {
            "temperature": self.temperature,
            "hardness": soft.amax(-1).mean().clamp(max=1).item(),
            "diversity": (1 - self._overlap().mean()).relu().item()
            if self.k_permutations > 1
            else 0.0,
        }

    def extra_repr(self) -> str:
        return f"n_positions={self.n_positions}, k_permutations={self.k_permutations}"
