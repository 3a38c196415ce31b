"""Bayesian Expectation Transformer layers, on the kernels of `bayes_kernels`."""

from bayesian_transformer._config import BayesianLayerConfig
from bayesian_transformer._encoder_layer import BayesianEncoderLayer, record_uncertainty
from bayesian_transformer._layer import BayesianExpectationTransformerLayer
from bayesian_transformer._losses import uncertainty_loss
from bayesian_transformer._optim import parameter_groups

__all__ = [
    "BayesianEncoderLayer",
    "BayesianExpectationTransformerLayer",
    "BayesianLayerConfig",
    "parameter_groups",
    "record_uncertainty",
    "uncertainty_loss",
]
