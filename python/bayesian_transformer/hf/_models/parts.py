"""The classifier's first and last stages."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._layers.attention import Attended
from bayesian_transformer._layers.config import Wanted
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer
from bayesian_transformer._layers.stage import Stage
from bayesian_transformer.hf._models.config import BayesianTransformerConfig


class WordEmbeddings(nn.Module):
    """Scaled embeddings with word dropout. Order comes from the layers' bias alone."""

    def __init__(self, config: BayesianTransformerConfig) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.words.weight, std=config.initializer_range)
        self.scale, self.word_dropout = config.embedding_scale, config.word_dropout

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.words(input_ids)
        if not self.training or not self.word_dropout:
            return x * self.scale
        kept = torch.rand(*input_ids.shape, 1, device=x.device) >= self.word_dropout
        return x * (kept.to(x.dtype) * self.scale)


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
        return (
            {"hidden_states": peaks, "peaks": peaks}
            if wanted.uncertainty
            else {"hidden_states": peaks}
        )

    def _uncertainty(
        self, attended: Attended, peaks: Tensor, real: Tensor | None
    ) -> dict[str, Any]:
        # The head only reads the moments. Attention's backward pass is then that of the mean, for
        # the tokens that won a feature.
        if self.training and attended.variance is not None:
            attended = attended._replace(
                mean=attended.mean.detach(), variance=attended.variance.detach()
            )
        return super()._uncertainty(attended, peaks, real)
