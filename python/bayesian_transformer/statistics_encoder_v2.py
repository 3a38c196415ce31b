"""Turns the statistics of the k passes into one learned uncertainty for each sample."""

from bayesian_transformer._layers.statistics import StatisticsEncoderV2

__all__ = ["StatisticsEncoderV2"]
