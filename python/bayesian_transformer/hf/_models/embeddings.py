"""From token ids to the first layer's input."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer.hf._models.compressed import BytePairs, ByteWords
from bayesian_transformer.hf._models.config import BayesianTransformerConfig
from bayesian_transformer.hf._models.hashing import commonest, run_buckets, table_rows
from bayesian_transformer.hf._predict.inputs import length_batches

_BATCH_TOKENS = 2**16


class PairEmbeddings(nn.Module):
    """A vector for each of the commonest pairs of neighbouring tokens, which starts at zero."""

    buckets: Tensor

    def __init__(self, n_pairs: int, d_model: int) -> None:
        super().__init__()
        self.register_buffer("buckets", torch.zeros(n_pairs, dtype=torch.int32))
        self.weight = nn.Parameter(torch.zeros(n_pairs + 1, d_model))
        self.sparse = False  # the gradient: Trainer cannot clip a sparse one

    def forward(self, ids: Tensor, real: Tensor | None) -> Tensor:
        """For each token, the vector of the pair that it ends."""
        rows = table_rows(self.buckets, run_buckets(ids, real, 2)[1])
        return nn.functional.embedding(rows, self.weight, padding_idx=0, sparse=self.sparse)


class WordEmbeddings(nn.Module):
    """Scaled embeddings with word dropout. Order comes from the pairs and the layers' bias."""

    words: Any  # an nn.Embedding, or ByteWords
    pairs: Any  # PairEmbeddings, BytePairs or None

    def __init__(self, config: BayesianTransformerConfig) -> None:
        super().__init__()
        if config.compressed_words is None:
            self.words = nn.Embedding(config.vocab_size, config.d_model)
            nn.init.normal_(self.words.weight, std=config.initializer_range)
        else:
            self.words = ByteWords(config.vocab_size, config.compressed_words, config.d_model)
        kind = PairEmbeddings if config.compressed_words is None else BytePairs
        self.pairs = kind(config.n_pairs, config.d_model) if config.n_pairs else None
        self.scale, self.word_dropout = config.embedding_scale, config.word_dropout

    def forward(
        self, input_ids: Any, real: Tensor | None = None, words: Tensor | None = None
    ) -> Tensor:
        """`words` stands in for the lookup in the table of that name."""
        x = self.words(input_ids) if words is None else words
        if self.pairs is not None:
            x = x + self.pairs(input_ids, real)
        if not self.training or not self.word_dropout:
            return x * self.scale
        kept = torch.rand(*x.shape[:2], 1, device=x.device) >= self.word_dropout
        return x * (kept.to(x.dtype) * self.scale)

    @torch.inference_mode(False)
    def fit_pairs(self, texts: list[Tensor], most: int) -> int:
        """Adds a table for the commonest pairs that occur twice or more, and returns how many."""
        batches = length_batches(texts, _BATCH_TOKENS)
        chosen = commonest((run_buckets(ids, real, 2)[1] for _, ids, real in batches), most)
        if len(chosen):
            self.pairs = PairEmbeddings(len(chosen), self.words.embedding_dim)
            self.pairs.to(self.words.weight).train(self.training).buckets.copy_(chosen)
        return len(chosen)
