"""A regression on token 1- to 3-grams, weighted by naive Bayes (after Wang and Manning, 2012)."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesian_transformer._common.wide import WideBuffers
from bayesian_transformer.hf._models.compressed import ByteTable
from bayesian_transformer.hf._models.hashing import commonest, run_buckets, table_rows
from bayesian_transformer.hf._predict.inputs import length_batches
from bayesian_transformer.hf._predict.ragged import Ragged
from bayesian_transformer.hf._tasks.kinds import Choice, Number, Task
from bayesian_transformer.hf._tasks.tasks import Tasks

_LONGEST = 3
_BATCH_TOKENS = 2**16
_MOST_WEIGHTS = 2**23  # over all columns
_PENALTY = 0.002  # on half the squared weights, against the sum of the texts' losses
_RIDGE = 1.0  # the same for a number, whose loss is the squared error
_ITERATIONS = 60
EVEN_MIX = 0.5


class NgramPath(WideBuffers):
    """Its logits are mixed with the transformer's. No optimiser trains it."""

    buckets: Tensor
    weight: Tensor  # (n_ngrams + 1, columns); row 0, for unlisted n-grams, is zero
    bias: Tensor
    mix: Tensor  # the factors on the transformer's logits and on these; (2, columns) if tasks > 1

    def __init__(self, n_ngrams: int, columns: int, tasks: int = 1) -> None:
        super().__init__()
        mix = torch.tensor([1.0, 0.0], dtype=torch.float32)
        self.register_buffer("buckets", torch.zeros(n_ngrams, dtype=torch.int32))
        self._add_weights(n_ngrams + 1, columns)
        self.register_buffer("bias", torch.zeros(columns, dtype=torch.float32))
        self.register_buffer("mix", mix if tasks == 1 else mix.unsqueeze(1).repeat(1, columns))

    def _add_weights(self, rows: int, columns: int) -> None:
        self.register_buffer("weight", torch.zeros(rows, columns, dtype=torch.float32))

    def _weights(self, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self.weight)

    def forward(self, ids: Tensor, real: Tensor | None) -> Tensor:
        """(B, columns) logits."""
        buckets = _distinct(ids, real)
        found = self._weights(table_rows(self.buckets, buckets)).sum(1)
        return found * _scale(buckets).to(found.dtype) + self.bias

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        mix = state.get(f"{prefix}mix")
        if mix is not None and not mix.is_meta and not ((mix >= 0) & mix.isfinite()).all():
            raise ValueError(f"the saved {prefix}mix is {mix.tolist()}; expected 0 or more")
        super()._load_from_state_dict(state, prefix, *rest)

    def mixed(self, logits: Tensor, own: Tensor) -> Tensor:
        return self.mix[0] * logits.to(own.dtype) + self.mix[1] * own

    def set_mix(self, columns: slice, factors: Tensor) -> None:
        """For the task that has those columns."""
        self.mix.view(2, -1)[:, columns] = factors.unsqueeze(1).to(self.mix)


class ByteNgrams(NgramPath):
    def _add_weights(self, rows: int, columns: int) -> None:
        self.table = ByteTable(rows, columns)

    def _weights(self, rows: Tensor) -> Tensor:
        return self.table(rows)


@torch.inference_mode(False)
def fit_ngrams(texts: Ragged | list[Tensor], table: Tensor, tasks: Tasks) -> NgramPath | None:
    """On the CPU, from the tasks' table of labels. None if no n-gram is in two texts."""
    batches = list(length_batches(texts, _BATCH_TOKENS))
    most = _MOST_WEIGHTS // max(tasks.width, 2)  # Listing an n-gram takes memory too.
    listed = commonest((_distinct(*batch[1:]) for batch in batches), most)
    if not len(listed):
        return None
    path = NgramPath(len(listed), tasks.width, len(tasks))
    path.buckets.copy_(listed)
    table = table.float()[[row for rows, _, _ in batches for row in rows]]
    counts = _Incidence(path.buckets, [batch[1:] for batch in batches])
    del batches
    for task in tasks:
        targets, known = task.targets(table)
        if not known.any():
            message = f"No row has a label for the task {task.name!r}, so its n-grams are zero."
            warnings.warn(message, stacklevel=4)
            continue
        weights = _regression(counts, task, targets, known.unsqueeze(1).float())
        path.weight[1:, task.logits], path.bias[task.logits] = weights[1:], weights[0]
    path.mix.fill_(EVEN_MIX)
    return path


def _regression(counts: "_Incidence", task: Task, targets: Tensor, known: Tensor) -> Tensor:
    """One task's weights. Row 0, which no text has, holds the bias."""
    if isinstance(task, Choice):
        penalty, offset = _PENALTY, 0.0
        ratios = _ratios(counts, task.indicators(targets) * known, known)
    else:  # The penalty must not draw the bias away from the mean.
        penalty, offset = _RIDGE, (targets.sum() / known.sum()).item()
        ratios = torch.ones(counts.rows, 1)

    def loss_and_gradient(weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = counts.by_text(weights * ratios) * counts.scale + (weights[0] + offset)
        errors = task.slope(logits, targets).mul_(known)
        gradient = counts.by_ngram(errors * counts.scale) * ratios + penalty * weights
        gradient[0] += errors.sum(0)
        loss = (task.loss(logits.double(), targets) * known[:, 0]).sum()
        return loss + penalty / 2 * weights.square().sum(), gradient

    weights = _minimise(loss_and_gradient, torch.zeros_like(ratios))
    weights[1:] *= ratios[1:]
    weights[0] += offset
    return weights


def _ratios(counts: "_Incidence", indicators: Tensor, known: Tensor) -> Tensor:
    """How much commoner each n-gram is in the texts that have a label than in the others."""
    inside = counts.by_ngram(indicators)
    return _log_shares(1 + inside) - _log_shares(1 + counts.by_ngram(known) - inside)


def fit_mix(logits: Tensor, of_ngrams: Tensor, targets: Tensor, task: Task) -> Tensor:
    """The two factors with the least loss on held-out rows.

    A unit Gaussian prior on their logarithms keeps them positive, and finite on few rows.
    """
    both = torch.stack([logits.cpu().double(), of_ngrams.cpu().double()], dim=2)
    targets, weight = targets.double(), 1.0
    if isinstance(task, Number) and len(targets):  # a Gaussian with the even mix's variance
        weight = 0.5 / (task.loss(EVEN_MIX * both.sum(2), targets).mean().item() or 1.0)

    def loss_and_gradient(logs: Tensor) -> tuple[Tensor, Tensor]:
        parts = both * (EVEN_MIX * logs.exp())
        mixed = parts.sum(2)
        loss = weight * task.loss(mixed, targets).sum() + logs.square().sum() / 2
        return loss, weight * (task.slope(mixed, targets).unsqueeze(2) * parts).sum((0, 1)) + logs

    return EVEN_MIX * _minimise(loss_and_gradient, both.new_zeros(2)).exp()


class _Incidence:
    """Which text has which listed n-gram, as sums in both directions."""

    def __init__(self, listed: Tensor, batches: list[tuple[Tensor, Tensor | None]]) -> None:
        self.rows = len(listed) + 1  # of a table of weights
        parts, sizes, scales = [], [], []
        for batch in batches:
            buckets = _distinct(*batch)
            rows = table_rows(listed, buckets)
            parts.append(rows[rows > 0].int())
            sizes.append((rows > 0).sum(1))
            scales.append(_scale(buckets))
        ngrams, of_texts, self.scale = torch.cat(parts), torch.cat(sizes), torch.cat(scales)
        texts = torch.arange(len(of_texts), dtype=torch.int32).repeat_interleave(of_texts)
        of_ngrams = ngrams.bincount(minlength=self.rows)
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
