"""What `bayesian_transformer` needs and users have no call for. It may change in any release."""

from bayes_kernels._ops.linear.tokens import in_pieces, map_tokens, zero_padding
from bayes_kernels._ops.orders.api import Orders, jittered_orders, matched_orders, repeated_orders
from bayes_kernels._ops.pooled.api import pooled_linear
from bayes_kernels._ops.pooled.reference import token_peaks
from bayes_kernels._ops.sinkhorn.api import keyed_gumbel_sinkhorn
from bayes_kernels._runtime.files import atomic_path
from bayes_kernels._runtime.philox import draw_key

__all__ = [
    "Orders",
    "atomic_path",
    "draw_key",
    "in_pieces",
    "jittered_orders",
    "keyed_gumbel_sinkhorn",
    "map_tokens",
    "matched_orders",
    "pooled_linear",
    "repeated_orders",
    "token_peaks",
    "zero_padding",
]
