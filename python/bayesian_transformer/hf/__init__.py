"""Hugging Face classes. They need the `transformers` extra."""

from bayesian_transformer.hf._convert import convert

__all__ = ["convert"]
