"""Bayesian Expectation Transformer layers, on the kernels of `bayes_kernels`."""

from bayesian_transformer._layers.config import BayesianLayerConfig
from bayesian_transformer._layers.encoder_layer import BayesianEncoderLayer, record_uncertainty
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer
from bayesian_transformer._loading import load
from bayesian_transformer._training.groups import parameter_groups
from bayesian_transformer._training.losses import uncertainty_loss

__all__ = [
    "BayesianEncoderLayer",
    "BayesianExpectationTransformerLayer",
    "BayesianLayerConfig",
    "load",
    "parameter_groups",
    "record_uncertainty",
    "uncertainty_loss",
]
