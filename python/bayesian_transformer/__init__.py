"""Bayesian Expectation Transformer layers, on the kernels of `bayes_kernels`."""

from bayesian_transformer._config import BayesianLayerConfig
from bayesian_transformer._layer import BayesianExpectationTransformerLayer
from bayesian_transformer._optim import parameter_groups

__all__ = ["BayesianExpectationTransformerLayer", "BayesianLayerConfig", "parameter_groups"]
