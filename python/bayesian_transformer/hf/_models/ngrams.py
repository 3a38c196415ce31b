"""A regression on token 1- to 3-grams, weighted by naive Bayes (after Wang and Manning, 2012)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesian_transformer._common.wide import WideBuffers
from bayesian_transformer.hf._models.hashing import commonest, run_buckets, table_rows
from bayesian_transformer.hf._predict.inputs import length_batches

_LONGEST = 3
_BATCH_TOKENS = 2**16
_MOST_WEIGHTS = 2**23  # over all classes
_PENALTY = 0.002  # on half the squared weights, against the sum of the texts' losses
_ITERATIONS = 60
EVEN_MIX = 0.5


class NgramPath(WideBuffers):
    """Its logits are mixed with the transformer's. No optimiser trains it."""

    buckets: Tensor
    weight: Tensor  # (n_ngrams + 1, classes); row 0, for unlisted n-grams, is zero
    bias: Tensor
    mix: Tensor  # the factors on the transformer's logits and on these

    def __init__(self, n_ngrams: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("buckets", torch.zeros(n_ngrams, dtype=torch.int32))
        self.register_buffer("weight", torch.zeros(n_ngrams + 1, classes, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(classes, dtype=torch.float32))
        self.register_buffer("mix", torch.tensor([1.0, 0.0], dtype=torch.float32))

    def forward(self, ids: Tensor, real: Tensor | None) -> Tensor:
        """(B, classes) logits."""
        buckets = _distinct(ids, real)
        found = functional.embedding(table_rows(self.buckets, buckets), self.weight).sum(1)
        return found * _scale(buckets).to(found.dtype) + self.bias

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        mix = state.get(f"{prefix}mix")
        if mix is not None and not mix.is_meta and not ((mix >= 0) & mix.isfinite()).all():
            raise ValueError(f"the saved {prefix}mix is {mix.tolist()}; expected 0 or more")
        super()._load_from_state_dict(state, prefix, *rest)

    def mixed(self, logits: Tensor, own: Tensor) -> Tensor:
        return self.mix[0] * logits.to(own.dtype) + self.mix[1] * own


@torch.inference_mode(False)
def fit_ngrams(texts: list[Tensor], labels: Tensor, classes: int) -> NgramPath | None:
    """On the CPU. None if no n-gram is in two texts."""
    batches = list(length_batches(texts, _BATCH_TOKENS))
    listed = commonest((_distinct(*batch[1:]) for batch in batches), _MOST_WEIGHTS // classes)
    if not len(listed):
        return None
    path = NgramPath(len(listed), classes)
    path.buckets.copy_(listed)
    labels = labels[[row for rows, _, _ in batches for row in rows]]
    counts = _Incidence(path.buckets, [batch[1:] for batch in batches])
    inside = counts.by_ngram(functional.one_hot(labels, classes).float())
    outside = inside.sum(1, keepdim=True) - inside
    ratios = _log_shares(1 + inside) - _log_shares(1 + outside)

    def loss_and_gradient(weights: Tensor) -> tuple[Tensor, Tensor]:
        """Row 0, which no text has, holds the bias."""
        logits = counts.by_text(weights * ratios) * counts.scale + weights[0]
        errors = logits.softmax(1) - functional.one_hot(labels, classes)
        gradient = counts.by_ngram(errors * counts.scale) * ratios + _PENALTY * weights
        gradient[0] += errors.sum(0)
        loss = functional.cross_entropy(logits.double(), labels, reduction="sum")
        return loss + _PENALTY / 2 * weights.square().sum(), gradient

    weights = _minimise(loss_and_gradient, torch.zeros_like(ratios))
    path.weight[1:], path.bias[:] = (weights * ratios)[1:], weights[0]
    path.mix.fill_(EVEN_MIX)
    return path


def fit_mix(logits: Tensor, of_ngrams: Tensor, labels: Tensor) -> Tensor:
    """The two factors with the least cross-entropy on held-out rows.

    A unit Gaussian prior on their logarithms keeps them positive, and finite on few rows.
    """
    both = torch.stack([logits.cpu().double(), of_ngrams.cpu().double()], dim=2)
    chosen = functional.one_hot(labels, both.shape[1])

    def loss_and_gradient(logs: Tensor) -> tuple[Tensor, Tensor]:
        parts = both * (EVEN_MIX * logs.exp())
        mixed = parts.sum(2)
        loss = functional.cross_entropy(mixed, labels, reduction="sum") + logs.square().sum() / 2
        return loss, ((mixed.softmax(1) - chosen).unsqueeze(2) * parts).sum((0, 1)) + logs

    return EVEN_MIX * _minimise(loss_and_gradient, both.new_zeros(2)).exp()


class _Incidence:
    """Which text has which listed n-gram, as sums in both directions."""

    def __init__(self, listed: Tensor, batches: list[tuple[Tensor, Tensor | None]]) -> None:
        parts, sizes, scales = [], [], []
        for batch in batches:
            buckets = _distinct(*batch)
            rows = table_rows(listed, buckets)
            parts.append(rows[rows > 0].int())
            sizes.append((rows > 0).sum(1))
            scales.append(_scale(buckets))
        ngrams, of_texts, self.scale = torch.cat(parts), torch.cat(sizes), torch.cat(scales)
        texts = torch.arange(len(of_texts), dtype=torch.int32).repeat_interleave(of_texts)
        of_ngrams = ngrams.bincount(minlength=len(listed) + 1)
        self._texts = ngrams, (of_texts.cumsum(0) - of_texts).int()
        self._ngrams = texts[ngrams.argsort(stable=True)], (of_ngrams.cumsum(0) - of_ngrams).int()

    def by_text(self, of_ngrams: Tensor) -> Tensor:
        return functional.embedding_bag(self._texts[0], of_ngrams, self._texts[1], mode="sum")

    def by_ngram(self, of_texts: Tensor) -> Tensor:
        return functional.embedding_bag(self._ngrams[0], of_texts, self._ngrams[1], mode="sum")


def _distinct(ids: Tensor, real: Tensor | None) -> Tensor:
    """(B, 3n): each of a text's buckets once, and -1 elsewhere."""
    buckets = torch.cat(run_buckets(ids, real, _LONGEST), dim=1).int().sort(1).values
    return torch.where(buckets != functional.pad(buckets, (1, 0), value=-1)[:, :-1], buckets, -1)


def _scale(buckets: Tensor) -> Tensor:
    """Gives each text's indicators a length of 1."""
    return (buckets >= 0).sum(1, keepdim=True).clamp(min=1).float().rsqrt()


def _log_shares(counts: Tensor) -> Tensor:
    return counts.log() - counts.sum(0).log()


def _minimise(loss_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    search = torch.optim.LBFGS(
        [x], max_iter=_ITERATIONS, history_size=5, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        loss, x.grad = loss_and_gradient(x)
        return loss

    search.step(closure)
    return x.detach()
