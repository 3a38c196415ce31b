"""A converted classifier's unfamiliarity: the layer's distance score, on an attention's values.

Values are a linear map of the block's input, which leaves a Mahalanobis distance as it is, and
every family hands them over together with its mask.
"""

from typing import Any

from torch import Tensor

from bayes_kernels._private import Batch, Moments, distance_scores, observe
from bayesian_transformer._common import distributed
from bayesian_transformer.hf._convert.branching import Run


def read(attention: Any, value: Tensor, real: Tensor | None, run: Run | None) -> None:
    """Adds (B, H, n, d) values to the moments in training, and scores them for `predict`."""
    if not (attention.training if run is None else run.scored or run.fitting):
        return
    if run is not None and len(value) > run.batch:
        value = value.unflatten(0, (run.k, -1)).mean(0)
        real = None if real is None else real[: run.batch]
    batch = Batch(attention.moments.state, value.transpose(1, 2).flatten(2), real, None, None)
    if run is None:
        # Where ranks drop layers at random, one could wait for another that makes no such call.
        drops = any(getattr(attention.config, x, 0) for x in ("layerdrop", "encoder_layerdrop"))
        observe(batch, None if drops else distributed.is_sharded(attention))
    elif run.fitting:
        observe(batch, None)
    elif Moments.of(batch.state, batch.tokens.shape[2]).counts[0] > 0:
        run.scores["unfamiliarity"] = distance_scores(batch).distance
