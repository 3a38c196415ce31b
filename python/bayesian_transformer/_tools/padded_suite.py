"""The layer on padded batches with the lengths of IMDB reviews."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bayes_kernels._tools.bench.case import Case, Settings, Workload
from bayesian_transformer._tools import layer_suite

# The middles of 32 equal shares of every fifth training review, in bert-base-uncased tokens,
# capped at 512.
IMDB_LENGTHS = (
    58, 78, 101, 122, 136, 146, 152, 158, 164, 169, 176, 183, 190, 198, 207, 216,
    226, 238, 250, 263, 281, 302, 325, 350, 379, 412, 449, 492, 512, 512, 512, 512,
)  # fmt: skip
_CAP = max(IMDB_LENGTHS)


def cases(settings: Settings) -> Iterator[Case]:
    works: dict[str, Callable[..., Workload]] = {
        "inference with uncertainty": layer_suite.inference
    }
    for dropout in (0.2, 0.0):
        works[f"training step, dropout {dropout}"] = functools.partial(
            layer_suite.training, dropout=dropout
        )
    for batch, n in settings.token_shapes((32, _CAP)):
        for name, work in works.items():
            title = f"layer {name}, IMDB lengths"
            prepare = functools.partial(_padded, work, settings, batch, n)
            sizes = layer_suite.sizes_of(settings, batch, n)
            yield Case(f"{title}, B={batch} n<={n}", prepare, title=title, sizes=sizes)


def lengths(batch: int, n: int) -> Tensor:
    """Scaled so that the cap becomes n, which keeps the share of padding."""
    shares = (2 * torch.randperm(batch) + 1) * len(IMDB_LENGTHS) // (2 * batch)
    return (torch.tensor(IMDB_LENGTHS)[shares] * n / _CAP).round().long().clamp(min=1)


def _padded(work: Callable[..., Workload], s: Settings, batch: int, n: int) -> Workload:
    counts = lengths(batch, n)
    longest = int(counts.max())
    return work(s, batch, longest, real=(torch.arange(longest) < counts.unsqueeze(1)).to(s.device))
