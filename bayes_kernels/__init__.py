"""Fused kernels for Bayesian Expectation Transformer layers."""

from bayes_kernels._assignment.api import linear_assignment
from bayes_kernels._attention.api import permuted_attention
from bayes_kernels._linear.api import fused_linear
from bayes_kernels._sinkhorn.api import gumbel_sinkhorn, sinkhorn

__all__ = ["fused_linear", "gumbel_sinkhorn", "linear_assignment", "permuted_attention", "sinkhorn"]
