"""The baseline: the Bayesian classifier's size, pooling and recipe, with PyTorch's attention."""

import torch
from torch import Tensor, nn

from bayesian_transformer._layers.stage import Stage
from bayesian_transformer._training.adversarial import adversarial_shift
from bayesian_transformer._training.optimizer import TableAdamW, embedding_groups
from bayesian_transformer.hf import BayesianTransformerConfig
from bayesian_transformer.hf._models.embeddings import WordEmbeddings
from bayesian_transformer.hf._models.network import ClassifierOutput
from bayesian_transformer.hf._models.ngrams import NgramPath

_POSITION_SIZE = 0.34  # gives the sinusoids the deviation that the words start with


class StandardClassifier(nn.Module):
    """Unless `fused` is cleared, it borrows our dense kernels, and differs in attention alone."""

    fused = True

    def __init__(self, config: BayesianTransformerConfig, sinusoids: bool) -> None:
        super().__init__()
        assert config.d_ff is not None and config.num_labels is not None
        d, self.heads, self.sinusoids = config.d_model, config.n_heads, sinusoids
        self.attention_dropout = config.attention_dropout or 0.0
        self.adversarial_norm = config.adversarial_norm
        self.embeddings = WordEmbeddings(config)
        self.in_proj, self.out_proj = nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.norm, self.dropout = nn.LayerNorm(d), nn.Dropout(config.dropout)
        self.linear1 = nn.Linear(d, config.d_ff)
        self.classifier = nn.Linear(config.d_ff, config.num_labels)
        nn.init.xavier_uniform_(self.in_proj.weight)
        nn.init.zeros_(self.in_proj.bias)
        nn.init.zeros_(self.out_proj.bias)
        self.ngrams: NgramPath | None = None
        self._table = torch.zeros(0, d)

    def forward(
        self, ids: Tensor, real: Tensor | None, labels: Tensor | None = None
    ) -> ClassifierOutput:
        """Takes (B, n) ids, padded on the right."""
        x, norm = self._embed(ids, real), self.adversarial_norm
        if labels is not None and self.training and norm:
            x = x + adversarial_shift(self, self._classify, x, real, labels, norm)
        logits = self._mixed(self._classify(x, real).unsqueeze(1), ids, real)[:, 0]
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return ClassifierOutput(loss, logits)

    def dropout_passes(self, ids: Tensor, real: Tensor | None, passes: int) -> Tensor:
        """MC dropout, (B, passes, classes). The attention precedes all dropout, so it is shared."""
        x = self._embed(ids, real)
        attended = self._attend(x, real)
        self.dropout.train()
        logits = [self._finish(x, attended, real) for _ in range(passes)]
        self.dropout.train(self.training)
        return self._mixed(torch.stack(logits, 1), ids, real)

    def make_optimizer(
        self, lr: float, *, embedding_lr: float, embedding_eps: float, **_: float
    ) -> torch.optim.AdamW:
        words, pairs = self.embeddings.words.weight, self.embeddings.pairs
        others = [p for name, p in self.named_parameters() if not name.startswith("embeddings.")]
        tables = embedding_groups(words, pairs, embedding_lr, embedding_eps)
        return TableAdamW([{"params": others, "lr": lr}, *tables])

    def _mixed(self, passes: Tensor, ids: Tensor, real: Tensor | None) -> Tensor:
        if self.ngrams is None or self.training:
            return passes
        return self.ngrams.mixed(passes, self.ngrams(ids, real).unsqueeze(1))

    def _embed(self, ids: Tensor, real: Tensor | None) -> Tensor:
        x = self.embeddings(ids, real)
        return x + self._positions(x) if self.sinusoids else x

    def _classify(self, x: Tensor, real: Tensor | None) -> Tensor:
        return self._finish(x, self._attend(x, real), real)

    def _attend(self, x: Tensor, real: Tensor | None) -> Tensor:
        projected = Stage(self.in_proj)(x, None) if self.fused else self.in_proj(x)
        parts = projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mask = None if real is None else real[:, None, None]
        dropout_p = self.attention_dropout if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout_p)
        return attended.transpose(1, 2).flatten(2)

    def _finish(self, x: Tensor, attended: Tensor, real: Tensor | None) -> Tensor:
        if self.fused:
            x = Stage(self.out_proj, dropout=self.dropout, norm=self.norm)(attended, real, x)
        else:
            x = self.norm(x + self.dropout(self.out_proj(attended)))
        return self.classifier(self.dropout(Stage(self.linear1).peaks(x, real)))

    def _positions(self, x: Tensor) -> Tensor:
        _, n, d = x.shape
        if len(self._table) < n:
            angles = torch.outer(torch.arange(n), 1e4 ** (-torch.arange(0, d, 2) / d))
            waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :d]
            self._table = (_POSITION_SIZE * waves).to(x)
        return self._table[:n]
