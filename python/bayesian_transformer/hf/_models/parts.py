"""The classifier's first and last stages."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._common import distributed
from bayesian_transformer._layers.block import Architecture, BayesianBlock
from bayesian_transformer._layers.config import BayesianLayerConfig
from bayesian_transformer._layers.masks import read_mask
from bayesian_transformer._layers.pooling import linear_peaks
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


class PoolingLayer(BayesianBlock):
    """A layer that ends at its feed-forward features, max-pooled over the tokens.

    The rest of the feed-forward block would reach no output, so it is neither held nor run.
    """

    def __init__(self, config: BayesianLayerConfig) -> None:
        super().__init__(config, Architecture())
        del self.linear2, self.norm2

    def forward(
        self, x: Tensor, mask: Tensor | None, uncertainty: bool, passes: bool
    ) -> dict[str, Any]:
        """`peaks` (B, d_ff); on request `uncertainty`, and `pass_peaks` (B, k, d_ff)."""
        masks = read_mask(mask, x, self.config.n_heads)
        if self.training:
            x = distributed.tie(x, self.statistics)
        mean, variance, each_pass, _ = self.self_attn(x, masks, uncertainty, passes, False)
        out: dict[str, Any] = {"peaks": self._peaks(x, mean, masks.real)}
        if passes and self.config.k_permutations == 1 and not self.training:
            out["pass_peaks"] = out["peaks"].unsqueeze(1)
        elif passes:  # One at a time, so that the features stay in cache.
            peaks = [self._peaks(x, attended, masks.real) for attended in each_pass.unbind(1)]
            out["pass_peaks"] = torch.stack(peaks, 1)
        if uncertainty:
            # The head only reads the moments. Attention's backward pass is then that of the mean,
            # for the tokens that won a feature.
            if self.training:
                mean, variance = mean.detach(), variance.detach()
            out.update(self._uncertainty(mean, variance, out["peaks"], masks.real))
        return out

    def _peaks(self, x: Tensor, attended: Tensor, real: Tensor | None) -> Tensor:
        x = Stage(self.self_attn.out_proj, dropout=self.dropout, norm=self.norm1)(attended, real, x)
        return linear_peaks(self.linear1, x, real)  # Its floor of 0 is the ReLU.
