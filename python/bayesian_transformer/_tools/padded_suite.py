"""The layer on padded batches with the lengths of IMDB reviews."""

import functools
from collections.abc import Callable, Iterator

import torch

from bayes_kernels._tools.bench.case import Case, Settings, Workload
from bayesian_transformer._tools import layer_suite

# The middles of 32 equal shares of every fifth training review, in bert-base-uncased tokens,
# capped at 512.
IMDB_LENGTHS = (
    58, 78, 101, 122, 136, 146, 152, 158, 164, 169, 176, 183, 190, 198, 207, 216,
    226, 238, 250, 263, 281, 302, 325, 350, 379, 412, 449, 492, 512, 512, 512, 512,
)  # fmt: skip


def cases(settings: Settings) -> Iterator[Case]:
    works: dict[str, Callable[..., Workload]] = {
        "inference with uncertainty": layer_suite.inference
    }
    for dropout in (0.2, 0.0):
        works[f"training step, dropout {dropout}"] = functools.partial(
            layer_suite.training, dropout=dropout
        )
    for batch, n in settings.shapes((32, 512)):
        for name, work in works.items():
            prepare = functools.partial(_padded, work, settings, batch, n)
            yield Case(f"layer {name}, IMDB lengths, B={batch} n<={n}", prepare)


def _padded(work: Callable[..., Workload], s: Settings, batch: int, cap: int) -> Workload:
    shares = (2 * torch.randperm(batch) + 1) * len(IMDB_LENGTHS) // (2 * batch)
    lengths = torch.tensor(IMDB_LENGTHS)[shares].clamp(max=cap)
    n = int(lengths.max())
    return work(s, batch, n, real=(torch.arange(n) < lengths.unsqueeze(1)).to(s.device))
