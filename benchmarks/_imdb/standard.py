"""The baseline: the Bayesian classifier's size, pooling and recipe, with PyTorch's attention."""

import torch
from torch import Tensor, nn

from bayesian_transformer._layers.stage import Stage
from bayesian_transformer.hf import BayesianTransformerConfig
from bayesian_transformer.hf._models.network import ClassifierOutput
from bayesian_transformer.hf._models.parts import WordEmbeddings

_POSITION_SIZE = 0.34  # gives the sinusoids the deviation that the words start with


class StandardClassifier(nn.Module):
    """Unless `fused` is cleared, it borrows our dense kernels, and differs in attention alone."""

    fused = True

    def __init__(self, config: BayesianTransformerConfig, sinusoids: bool) -> None:
        super().__init__()
        assert config.d_ff is not None and config.num_labels is not None
        d, self.heads, self.sinusoids = config.d_model, config.n_heads, sinusoids
        self.attention_dropout = config.attention_dropout or 0.0
        self.embeddings = WordEmbeddings(config)
        self.in_proj, self.out_proj = nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.norm, self.dropout = nn.LayerNorm(d), nn.Dropout(config.dropout)
        self.linear1 = nn.Linear(d, config.d_ff)
        self.classifier = nn.Linear(config.d_ff, config.num_labels)
        nn.init.xavier_uniform_(self.in_proj.weight)
        nn.init.zeros_(self.in_proj.bias)
        nn.init.zeros_(self.out_proj.bias)
        self._table = torch.zeros(0, d)

    def forward(
        self, ids: Tensor, real: Tensor | None, labels: Tensor | None = None
    ) -> ClassifierOutput:
        """Takes (B, n) ids, padded on the right."""
        logits = self._finish(*self._attend(ids, real), real)
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return ClassifierOutput(loss, logits)

    def dropout_passes(self, ids: Tensor, real: Tensor | None, passes: int) -> Tensor:
        """MC dropout, (B, passes, classes). The attention precedes all dropout, so it is shared."""
        before = self._attend(ids, real)
        self.dropout.train()
        logits = [self._finish(*before, real) for _ in range(passes)]
        self.dropout.train(self.training)
        return torch.stack(logits, 1)

    def make_optimizer(
        self, lr: float, *, embedding_lr: float, embedding_eps: float, **_: float
    ) -> torch.optim.AdamW:
        words = self.embeddings.words.weight
        groups = [
            {"params": [p for p in self.parameters() if p is not words], "lr": lr},
            {"params": [words], "lr": embedding_lr, "eps": embedding_eps},
        ]
        return torch.optim.AdamW(groups, weight_decay=0.0, fused=True)

    def _attend(self, ids: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.embeddings(ids)
        if self.sinusoids:
            x = x + self._positions(x)
        projected = Stage(self.in_proj)(x, None) if self.fused else self.in_proj(x)
        parts = projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mask = None if real is None else real[:, None, None]
        dropout_p = self.attention_dropout if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout_p)
        return x, attended.transpose(1, 2).flatten(2)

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
