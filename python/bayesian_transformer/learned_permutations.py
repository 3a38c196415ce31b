"""Permutations learned with Gumbel-Sinkhorn (Mena et al., 2018)."""

from bayesian_transformer._layers.generator import LearnedPermutationGenerator

__all__ = ["LearnedPermutationGenerator"]
