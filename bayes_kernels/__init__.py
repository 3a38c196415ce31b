"""Fused kernels for Bayesian Expectation Transformer layers."""

from bayes_kernels._attention.api import permuted_attention

__all__ = ["permuted_attention"]
