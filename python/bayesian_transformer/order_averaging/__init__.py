"""Average a frozen causal language model's answer over orders of the items in its prompt.

After "LLMs are Bayesian, in Expectation, not in Realization" (arXiv 2507.11768).
"""

from bayesian_transformer.order_averaging._average import (
    OrderAverage,
    average_over_option_orders,
    average_over_orders,
)

__all__ = ["OrderAverage", "average_over_option_orders", "average_over_orders"]
