"""The classifier's last layer."""

import torch
from torch import Tensor

from bayes_kernels._private import PassesToPool, PassMoments, pooled_passes
from bayesian_transformer._layers.config import Wanted
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer
from bayesian_transformer._layers.stage import Stage


class PoolingLayer(BayesianExpectationTransformerLayer):
    """A layer whose `hidden_states` are its activations, max-pooled over the tokens: (B, d_ff).

    The rest of the feed-forward half would reach no output, so it is neither held nor run.
    """

    _narrows = False

    def _feed_forward_stages(self) -> tuple[Stage, ...]:
        return (Stage(self.linear1),)

    def _feed_forward_half(
        self, x: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        peaks = Stage(self.linear1).peaks(x, real)  # Its floor of 0 is the ReLU.
        out = {"hidden_states": peaks, "features": peaks.unsqueeze(1)}
        return out | {"tokens": x} if wanted.uncertainty or self.training else out

    def _after_passes(
        self, x: Tensor, passes: Tensor, real: Tensor | None, wanted: Wanted
    ) -> dict[str, Tensor]:
        plain = self._projection().is_plain() and Stage(self.linear1).is_plain()
        if torch.is_grad_enabled() or self.dropout.training or wanted.features or not plain:
            return super()._after_passes(x, passes, real, wanted)
        modules = (self.self_attn.out_proj, self.norm1, self.linear1)
        weights = [weight for module in modules for weight in (module.weight, module.bias)]
        problem = PassesToPool._make([passes, x, *weights, real, self.norm1.eps])
        mean, variance, tokens, peaks = pooled_passes(problem)
        out = {"hidden_states": peaks[:, 0], "passes": peaks[:, 1:], "tokens": tokens}
        moments = PassMoments(mean, variance)
        return out | self._summary(moments, peaks[:, :1], real) if wanted.uncertainty else out

    def _summary(
        self, moments: PassMoments, features: Tensor, real: Tensor | None
    ) -> dict[str, Tensor]:
        # The head only reads the moments. Attention's backward pass is then that of the mean, for
        # the tokens that won a feature.
        if self.training:
            moments = moments._replace(
                mean=moments.mean.detach(), variance=moments.variance.detach()
            )
        return super()._summary(moments, features, real)
