"""Hugging Face classes. They need the `transformers` extra."""

from bayesian_transformer.hf._callback import TemperatureAnnealingCallback
from bayesian_transformer.hf._classifier import BayesianTransformerForSequenceClassification
from bayesian_transformer.hf._config import BayesianTransformerConfig
from bayesian_transformer.hf._convert import convert

__all__ = [
    "BayesianTransformerConfig",
    "BayesianTransformerForSequenceClassification",
    "TemperatureAnnealingCallback",
    "convert",
]
