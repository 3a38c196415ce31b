"""Fused kernels for Bayesian Expectation Transformer layers."""

from bayes_kernels._ops.assignment.api import linear_assignment
from bayes_kernels._ops.attention.api import permuted_attention
from bayes_kernels._ops.linear.api import fused_linear
from bayes_kernels._ops.sinkhorn.api import gumbel_sinkhorn, sinkhorn

__all__ = ["fused_linear", "gumbel_sinkhorn", "linear_assignment", "permuted_attention", "sinkhorn"]
