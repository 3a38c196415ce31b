"""Hugging Face classes. They need the `transformers` extra."""

from bayesian_transformer.hf._convert.convert import convert
from bayesian_transformer.hf._models.callback import TemperatureAnnealingCallback
from bayesian_transformer.hf._models.classifier import BayesianTransformerForSequenceClassification
from bayesian_transformer.hf._models.compression import compress, decompress
from bayesian_transformer.hf._models.config import BayesianTransformerConfig
from bayesian_transformer.hf._predict.retask import for_tasks

__all__ = [
    "BayesianTransformerConfig",
    "BayesianTransformerForSequenceClassification",
    "TemperatureAnnealingCallback",
    "compress",
    "convert",
    "decompress",
    "for_tasks",
]
