"""A score for text that is unlike the training text."""

from typing import Any

import torch
from torch import Tensor

from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers.moments import token_mean
from bayesian_transformer.hf._predict.inputs import length_batches
from bayesian_transformer.hf._predict.ragged import Ragged

# Saved counts rely on these two values: never change them.
_PAIR_BUCKETS = 2**18
_PAIR_FACTOR = 1_000_003
_BATCH_TOKENS = 2**16


class TokenCounts(VersionedModule):
    """How often training saw each token, and each pair of neighbours (hashed).

    A mean estimated from c examples has a posterior width of about 1 / sqrt(1 + c). A text's score
    is the mean of that over its tokens, averaged with the same over its inner pairs.
    """

    tokens: Tensor
    pairs: Tensor

    _DTYPE = torch.int64

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.register_buffer("tokens", torch.zeros(vocab_size, dtype=self._DTYPE))
        self.register_buffer("pairs", torch.zeros(_PAIR_BUCKETS, dtype=self._DTYPE))
        self.register_load_state_dict_pre_hook(_take_stored_size)

    @torch.inference_mode(False)
    def fit(self, texts: Ragged, vocab_size: int) -> None:
        self.tokens = self.tokens.new_zeros(vocab_size)
        self.pairs.zero_()
        for _, ids, mask in length_batches(texts, _BATCH_TOKENS):
            real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
            seen = (self.tokens, ids[real]), (self.pairs, _buckets(ids)[real[:, 1:]])
            for counts, items in seen:
                counts += items.bincount(minlength=len(counts)).to(counts.device)

    def forward(self, texts: Ragged) -> Tensor:
        """A score from 0 to 1 for each text."""
        scores = torch.zeros(len(texts), device=self.tokens.device)
        for rows, ids, real in length_batches(texts, _BATCH_TOKENS):
            real = None if real is None else real.to(scores.device)
            scores[rows] = self._score(ids.to(scores.device), real)
        return scores

    def _score(self, ids: Tensor, real: Tensor | None) -> Tensor:
        """Of (B, n) ids, padded on the right."""
        size = len(self.tokens)  # the vocabulary may have grown since
        of_tokens = self._mean_width(self.tokens[ids.clamp(max=size - 1)] * (ids < size), real)
        # The outer pairs hold the tokenizer's markers: they tell only where the text was cut.
        inner = self.pairs[_buckets(ids[:, 1:-1])]
        of_pairs = self._mean_width(inner, None if real is None else real[:, 3:])
        return torch.where(of_pairs > 0, (of_tokens + of_pairs) / 2, of_tokens)  # 0 is no pair

    def _mean_width(self, stored: Tensor, real: Tensor | None) -> Tensor:
        return token_mean(self.widths(stored).unsqueeze(2), real).squeeze(1)

    @staticmethod
    def widths(stored: Tensor) -> Tensor:
        return (1 + stored).float().rsqrt()

    @staticmethod
    def stored(widths: Tensor) -> Tensor:
        return (widths.pow(-2) - 1).round()


class ByteCounts(TokenCounts):
    """Holds the widths themselves, in 255 steps down from 1."""

    _DTYPE = torch.uint8

    @staticmethod
    def widths(stored: Tensor) -> Tensor:
        return 1 - stored.float() / 256

    @staticmethod
    def stored(widths: Tensor) -> Tensor:
        return (256 * (1 - widths)).round().clamp(max=255)


@torch.inference_mode(False)
def _take_stored_size(module: TokenCounts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in (f"{prefix}tokens", f"{prefix}pairs"):
        if name in state and not state[name].is_meta and (state[name] < 0).any():
            raise ValueError(f"the saved {name} holds a negative number; expected counts")
    stored = state.get(f"{prefix}tokens")
    if stored is not None and stored.shape != module.tokens.shape:
        module.tokens = module.tokens.new_zeros(stored.numel())


def _buckets(ids: Tensor) -> Tensor:
    return (ids[:, :-1] * _PAIR_FACTOR + ids[:, 1:]) % (2**31 - 1) % _PAIR_BUCKETS
