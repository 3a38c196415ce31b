"""Permutations learned with Gumbel-Sinkhorn (Mena et al., 2018)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels import gumbel_sinkhorn, sinkhorn
from bayesian_transformer import _distributed, _validate
from bayesian_transformer._versioned import VersionedModule

__all__ = ["LearnedPermutationGenerator"]

# The share of tokens that two passes place alike, above which the regulariser acts.
_COLLAPSE = 0.9


class LearnedPermutationGenerator(VersionedModule):
    """k distributions over permutations of `n_positions` tokens, which start uniform.

    `logits[m, i, s]` scores putting token i in slot s in pass m. They learn only at a rate of
    their own: see `parameter_groups`.
    """

    saved_temperature: Tensor

    def __init__(
        self,
        n_positions: int,
        k_permutations: int,
        temperature: float = 1.0,
        min_temperature: float = 0.3,
        anneal_rate: float = 0.03,
    ) -> None:
        super().__init__()
        self.n_positions = _validate.count("n_positions", n_positions)
        self.k_permutations = _validate.count("k_permutations", k_permutations)
        self.min_temperature = _validate.positive("min_temperature", min_temperature)
        self.anneal_rate = _validate.number("anneal_rate", anneal_rate, 0)
        self.logits = nn.Parameter(torch.zeros(k_permutations, n_positions, n_positions))
        # The kernels take a Python number, so that no step waits for the GPU to read a buffer.
        # The buffer holds that number's bits, which `half()` and the like then leave alone.
        self.register_buffer("saved_temperature", torch.zeros((), dtype=torch.int64))
        self.temperature = temperature
        self.register_load_state_dict_post_hook(LearnedPermutationGenerator._read_temperature)

    @property
    def temperature(self) -> float:
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature = _validate.positive("temperature", value)
        bits = torch.tensor(self._temperature, dtype=torch.float64, device="cpu").view(torch.int64)
        self.saved_temperature.copy_(bits)

    def _read_temperature(self, *_: Any) -> None:
        if not self.saved_temperature.is_meta:
            self._temperature = self.saved_temperature.cpu().view(torch.float64).item()

    def train(self, mode: bool = True) -> "LearnedPermutationGenerator":
        if mode != self.training:  # some loaders set buffers without hooks, and then call eval()
            self._read_temperature()
        return super().train(mode)

    def forward(self, batch_size: int = 1, hard: bool = True) -> Tensor:
        """(k, batch_size, n, n) independent samples. Hard ones have the soft ones' gradient."""
        samples = _validate.count("batch_size", batch_size, 0)
        drawn = gumbel_sinkhorn(self.logits, n_samples=samples, tau=self._temperature, hard=hard)
        return drawn.transpose(0, 1)

    def anneal_temperature(self) -> None:
        """Multiplies the temperature by exp(-anneal_rate), down to the minimum."""
        floor = min(self.min_temperature, self._temperature)
        self.temperature = max(floor, self._temperature * math.exp(-self.anneal_rate))

    def _overlap(self) -> Tensor:
        """Roughly, the share of tokens that two different passes put in the same slot."""
        marginals = sinkhorn(_distributed.whole(self.logits).float())
        pairs = self.k_permutations * (self.k_permutations - 1)
        shared = marginals.sum(0).square().sum() - marginals.square().sum()
        return shared / (max(pairs, 1) * self.n_positions)

    def get_regularization_loss(self) -> Tensor:
        """Zero until the passes are about to collapse into one, and 1 when they have.

        A penalty on any overlap would scatter tokens that ought to stay near their place.
        """
        return ((self._overlap() - _COLLAPSE).relu() / (1 - _COLLAPSE)).square()

    @torch.no_grad()
    def get_permutation_quality_metrics(self) -> dict[str, float]:
        """`hardness`: the mean largest entry in a row of the noise-free soft matrices.

        `diversity`: the share of tokens that two passes place differently (0 when k = 1).
        """
        soft = sinkhorn(_distributed.whole(self.logits).float(), tau=self._temperature)
        return {
            "temperature": self._temperature,
            "hardness": soft.amax(-1).mean().clamp(max=1).item(),
            "diversity": (1 - self._overlap()).relu().item() if self.k_permutations > 1 else 0.0,
        }

    def extra_repr(self) -> str:
        return f"n_positions={self.n_positions}, k_permutations={self.k_permutations}"
