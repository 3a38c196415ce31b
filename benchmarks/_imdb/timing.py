"""Time and memory of the trained networks, side by side on the same batches.

The runs' own clocks are no basis for a ratio: they ran at different times, perhaps not alone.
"""

import copy
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from bayes_kernels._tools.bench import measure
from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import training
from bayesian_transformer.hf._predict.inputs import length_batches
from benchmarks._imdb import naive_bayes, networks, ngrams
from benchmarks._imdb.runs import Run
from benchmarks._imdb.study import MEMBERS, Study

log = logging.getLogger("imdb")
T = TypeVar("T")

_BATCHES, _TEST_BATCHES = 8, 8
_MOST_ROUNDS = 15
_PLAIN = "standard/unfused"
_UNTIMED = ("plain", "pairs", "adversarial")
_WORK = Callable[[], object]


def time_rows(study: Study, rows: Sequence[str]) -> dict[str, dict[str, dict[str, Any]]]:
    """For "epoch" and "inference", each contender's seconds for the whole split, and memory.

    A Bayesian row is timed through `predict`, and as "<row>/forward" through `forward`.
    The "epoch" of naive Bayes is its whole fit.
    """
    log.info("Timing: the machine should be otherwise idle")
    sample, scale = _test_sample(study.splits.test, networks.batch_tokens(study.device))
    texts, fits = sample.ids, {}
    epochs: dict[str, tuple[_WORK, float]] = {}
    inference: dict[str, _WORK] = {}
    for row in rows:
        run = study.run(row, study.seeds[0])
        if row == "naive_bayes":
            model, fits[row] = _timed_fit(run)
            inference[row] = partial(model, sample.strings)
            continue
        if row == "ngrams":
            path = ngrams.restored(run.scores().tensors["model"])
            inference[row] = partial(ngrams.logits, path, texts)
            continue
        if row in _UNTIMED:
            continue
        network = study.finished(row, run.seed)
        if row == "mc_dropout":
            inference[row] = partial(networks.dropout_passes, network, texts, MEMBERS)
        elif row == "ensemble":
            others = [member.trained()[0] for member in study.members()[1:]]
            inference[row] = partial(_in_turn, [network, *others], texts)
        else:
            inference[row] = partial(networks.score, network, texts)
        if row in networks.NAMES and row != "standard":
            inference[f"{row}/forward"] = partial(networks.single_pass, network, texts)
        epochs[run.name] = _training_sample(run, network)
        if row == "standard":
            plain = copy.deepcopy(network)
            plain.fused = False
            epochs[_PLAIN] = _training_sample(run, plain)
            inference[_PLAIN] = partial(networks.score, plain, texts)
    scaled = {name: (work, scale) for name, work in inference.items()}
    return {
        "epoch": _measure(epochs, study.device) | fits,
        "inference": _measure(scaled, study.device),
    }


def _timed_fit(run: Run) -> tuple[naive_bayes.Model, dict[str, Any]]:
    """No sample stands for a fit, so it is run once, alone, and gets no ratio."""
    strength, done = run.scores().facts["C"], []

    def work() -> None:
        start = time.perf_counter()
        model = naive_bayes.fit(run.splits, [strength])
        done.append((model, time.perf_counter() - start))

    peak = measure.peak_bytes(work, "cpu")
    if peak is None:  # then it has not run
        work()
    model, seconds = done[0]
    return model, {"seconds": seconds, "rounds": 1, "peak_bytes": peak}


def _spread(ordered: list[T], count: int) -> list[T]:
    """The middle item of each of `count` equal parts."""
    count = min(count, len(ordered))
    return [ordered[(2 * part + 1) * len(ordered) // (2 * count)] for part in range(count)]


def _test_sample(texts: Texts, batch_tokens: int) -> tuple[Texts, float]:
    """Whole batches of every length, and how many times that the split is.

    Single texts of every length would be batched with far more padding than the split has.
    """
    batches = [rows for rows, _, _ in length_batches(texts.ids, batch_tokens)]
    sample = _spread(batches, _TEST_BATCHES)
    return texts.select([row for rows in sample for row in rows]), len(batches) / len(sample)


def _in_turn(members: list[Any], texts: list[Tensor]) -> list[Tensor]:
    return [networks.single_pass(member, texts) for member in members]


def _training_sample(run: Run, trained: Any) -> tuple[_WORK, float]:
    """Steps on batches of every length, and how many times that an epoch is."""
    torch.manual_seed(0)
    epoch = list(training.batches(run.splits.train, run.recipe))
    sample = _spread(sorted(epoch, key=lambda batch: batch[0].numel()), _BATCHES)
    network = copy.deepcopy(trained).train()
    optimizer = training.make_optimizer(network, run.recipe)
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # the same work, and every round sees the same weights
    return lambda: [training.step(network, optimizer, x) for x in sample], len(epoch) / len(sample)


def _measure(works: dict[str, tuple[_WORK, float]], device: str) -> dict[str, dict[str, Any]]:
    if not works:
        return {}
    # The smaller the sample's share of the split, the more rounds it can afford.
    fewest = min(_MOST_ROUNDS, int(min(scale for _, scale in works.values()) / 4))
    calls = {name: work for name, (work, _) in works.items()}
    times = measure.interleaved(calls, device, 0, fewest_rounds=fewest)
    seconds = {name: [x * works[name][1] for x in rounds] for name, rounds in times.items()}
    found = {}
    for name, (work, _) in works.items():
        found[name] = {
            "seconds": statistics.median(seconds[name]),
            "rounds": len(seconds[name]),
            "peak_bytes": measure.peak_bytes(work, device),
        }
        for key, baseline in (("over_standard", "standard"), ("over_unfused", _PLAIN)):
            if baseline in seconds:
                pairs = zip(seconds[name], seconds[baseline], strict=True)
                found[name][key] = statistics.median(a / b for a, b in pairs)
    return found
