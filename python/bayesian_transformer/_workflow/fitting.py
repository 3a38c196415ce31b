"""The `train` command."""

import contextlib
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bayes_kernels._private import write_json
from bayesian_transformer import hf
from bayesian_transformer._data import columns
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tasks import Kind
from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import fit_report, outputs, processes, starts, training
from bayesian_transformer._workflow.answers import COVERAGE
from bayesian_transformer._workflow.holdout import Holdout, hold_out
from bayesian_transformer._workflow.model import TextModel, is_from_scratch
from bayesian_transformer._workflow.rows import Labelled, Source, read_labelled
from bayesian_transformer._workflow.stopping import History, Stopping

log = logging.getLogger(__name__)
_MOST_NGRAM_TOKENS = 8_000_000  # their fit holds about 80 bytes for each


class Options(NamedTuple):
    """All that decides the model, besides the data."""

    label_columns: list[str]
    kinds: list[Kind]
    earlier: str | None
    epochs: int | None
    seed: int
    max_error_rate: float
    compress: bool


def train(
    source: Source, output: Path, options: Options, overwrite: bool, device: str | None
) -> str:
    """Returns the report as text, in the first process."""
    chosen, table = processes.device_named(device), source.open("train")
    inputs = [*table.paths, *filter(None, [options.earlier])]
    outputs.check_folder(output, inputs, overwrite)
    torch.manual_seed(options.seed)
    earlier = starts.earlier_model(options.earlier) if options.earlier else None
    if options.compress and earlier and not is_from_scratch(earlier[0]):
        raise DataError(
            "--compress stores a model's tables in 8 bits; it cannot go with an encoder"
        )
    text = source.text_of(table, None, options.label_columns)
    data = _read(table, text, options)
    parts = hold_out(data, options.seed)
    log.info("%s", fit_report.rows_line({key: len(x) for key, x in parts._asdict().items()}))

    run = outputs.Unfinished(output)
    identity = repr((data.digest(), options.earlier, options.epochs, options.seed))
    with contextlib.ExitStack() as held:
        with processes.joined(chosen):
            is_first = processes.rank() == 0
            if is_first:
                held.enter_context(run.held(identity, overwrite))
            processes.of_first(None)  # The others may now read the checkpoint.
            start = starts.start(data.select(parts.training), earlier, options.epochs)
            reader = start.reader
            texts = _texts(reader, data.select(parts.training)).truncated(start.recipe.train_length)
            stopping = Stopping(
                _texts(reader, data.select(parts.stopping)), run.best, start.recipe.epochs
            )
            history = _learn(start, texts, stopping, run.checkpoint, options.seed, chosen)
        if not is_first:
            return ""
        stopping.restore_best(reader.model)
        _finish(reader, texts, data, parts, options)
        reader.model.config.text_column = text
        _save(reader, run.model)
        del texts
        log.info("fitting the baseline")
        report = fit_report.report(reader, data, parts, history, options.max_error_rate)
        write_json(run.model / outputs.REPORT, report)
        outputs.check_folder(output, inputs, overwrite)  # It may have changed since.
        run.publish()
    return fit_report.as_text(report, reader.tasks, output)


def _read(table: Any, text: str, options: Options) -> Labelled:
    names = columns.label_columns(table, options.label_columns, text)
    kinds: list[Kind | None] = [*options.kinds] or [None]
    if len(kinds) not in (1, len(names)):
        raise DataError(f"--task is given {len(kinds)} times; expected once, or {len(names)} times")
    data = read_labelled(table, text, names, kinds * (len(names) // len(kinds)))
    for task in data.tasks:
        kind = {"class": "one of {} classes", "labels": "any of {} labels", "number": "a number"}
        log.info("%r, from %r: %s", task.name, text, kind[task.kind].format(len(task.labels)))
    return data


def _texts(reader: TextModel, data: Labelled) -> Texts:
    return Texts(reader.ids(data.texts), torch.from_numpy(data.targets), data.texts)


def _learn(
    start: starts.Start, texts: Texts, stopping: Stopping, checkpoint: Path, seed: int, device: Any
) -> History:
    model = start.reader.model
    if is_from_scratch(model) and model.embeddings.pairs is None:
        model.fit_pairs(_sample(texts, seed).ids, max_pairs=start.recipe.max_pairs)
    model.to(device)
    history = training.train(
        model,
        texts,
        start.recipe,
        seed,
        title="training",
        checkpoint=checkpoint,
        optimizer=start.optimizer(),
        stopping=stopping,
    )
    model.zero_grad()
    return history


def _save(reader: TextModel, folder: Path) -> None:
    try:
        reader.model.save_pretrained(folder)
        reader.tokenizer.save_pretrained(folder)
    except Exception as error:  # Each of the writers has its own type for a full disk.
        raise DataError(f"cannot write {folder}: {error}") from error
    for path in folder.glob("*.safetensors"):  # which only their owner could read
        shutil.copymode(folder / "config.json", path)


def _sample(texts: Texts, seed: int) -> Texts:
    """As many rows as the fit of pairs or n-grams has memory for."""
    order = np.random.default_rng(seed).permutation(len(texts))
    totals = np.cumsum([texts.ids[row].shape[0] for row in order.tolist()])
    return texts.select(np.sort(order[totals <= _MOST_NGRAM_TOKENS]))


def _finish(
    reader: TextModel, texts: Texts, data: Labelled, parts: Holdout, options: Options
) -> None:
    """Fits all that follows training. Each step would clear those after it."""
    model, batch_tokens = reader.model, reader.batch_tokens()
    if is_from_scratch(model):
        log.info("fitting the n-grams")
        sample = _sample(texts, options.seed)
        model.fit_ngrams(sample.ids, labels=sample.labels)
    model.fit_unfamiliarity(texts.ids)
    if options.compress:
        # An earlier model's rows were trained on texts that are not at hand.
        hf.compress(model, None if options.earlier else texts.ids)
    log.info("calibrating")
    # Choosing an epoch hardly fits the rows for stopping, and a small file needs them here too.
    rows = np.concatenate([parts.stopping, parts.calibration])
    first, second = (_texts(reader, data.select(x)) for x in (rows, parts.review))
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        model.calibrate(first.ids, labels=first.labels, batch_tokens=batch_tokens)
    if any(doubt.category is UserWarning for doubt in doubts):
        log.warning(
            "Confidence may be off: the held-out rows are too few, all right, or right by chance."
        )
    with warnings.catch_warnings():  # The report says where the rows are too few.
        warnings.simplefilter("ignore", UserWarning)
        model.fit_review_threshold(
            second.ids,
            labels=second.labels,
            max_error_rate=options.max_error_rate,
            coverage=COVERAGE,
            batch_tokens=batch_tokens,
        )
