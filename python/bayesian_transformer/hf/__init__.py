"""Hugging Face classes. They need the `transformers` extra."""

from bayesian_transformer.hf._convert.convert import convert
from bayesian_transformer.hf._models.callback import TemperatureAnnealingCallback
from bayesian_transformer.hf._models.classifier import BayesianTransformerForSequenceClassification
from bayesian_transformer.hf._models.config import BayesianTransformerConfig

__all__ = [
    "BayesianTransformerConfig",
    "BayesianTransformerForSequenceClassification",
    "TemperatureAnnealingCallback",
    "convert",
]
