"""What `bayesian_transformer` needs and users have no call for. It may change in any release."""

from bayes_kernels._ops.attention.api import PassMoments, attention_moments, attention_weights
from bayes_kernels._ops.encoder import problem as encoder
from bayes_kernels._ops.encoder.api import encoder_inference
from bayes_kernels._ops.encoder.checks import is_plain_inference
from bayes_kernels._ops.learned.api import learned_orders
from bayes_kernels._ops.linear.tokens import in_pieces, map_tokens, zero_padding
from bayes_kernels._ops.orders.api import Orders, jittered_orders, matched_orders, repeated_orders
from bayes_kernels._ops.pooled.api import pooled_linear
from bayes_kernels._ops.pooled.reference import token_peaks
from bayes_kernels._ops.pooled_passes.api import pooled_passes
from bayes_kernels._ops.pooled_passes.problem import Problem as PassesToPool
from bayes_kernels._ops.scores.api import distance_scores, observe
from bayes_kernels._ops.scores.problem import Batch, Moments, state_size
from bayes_kernels._ops.sinkhorn.api import keyed_gumbel_sinkhorn
from bayes_kernels._ops.summary.api import pass_summary
from bayes_kernels._runtime import limits
from bayes_kernels._runtime.files import atomic_path, write_json
from bayes_kernels._runtime.library import in_backward
from bayes_kernels._runtime.philox import draw_key

__all__ = [
    "Batch",
    "Moments",
    "Orders",
    "PassMoments",
    "PassesToPool",
    "atomic_path",
    "attention_moments",
    "attention_weights",
    "distance_scores",
    "draw_key",
    "encoder",
    "encoder_inference",
    "in_backward",
    "in_pieces",
    "is_plain_inference",
    "jittered_orders",
    "keyed_gumbel_sinkhorn",
    "learned_orders",
    "limits",
    "map_tokens",
    "matched_orders",
    "observe",
    "pass_summary",
    "pooled_linear",
    "pooled_passes",
    "repeated_orders",
    "state_size",
    "token_peaks",
    "write_json",
    "zero_padding",
]
