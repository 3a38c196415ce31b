"""A trained model with its tokenizer: from strings to answers."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from bayesian_transformer import hf
from bayesian_transformer._data.columns import cleaned
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tasks import Task
from bayesian_transformer._data.texts import truncated
from bayesian_transformer._workflow import answers, tokens
from bayesian_transformer._workflow.answers import Answers
from bayesian_transformer._workflow.processes import batch_tokens, device_named
from bayesian_transformer.hf._predict.predictor import Predictor

log = logging.getLogger(__name__)
# A model from scratch has no positions to run out of, but its time is quadratic in the tokens.
_LONGEST = 65_536


class TextModel:
    """What `load` returns. `model` and `tokenizer` are those of transformers."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.encode = model, tokenizer, tokens.Encoder(tokenizer)
        config = model.config
        stored = getattr(config, "tasks", None) or [_plain_task(config)._asdict()]
        self.tasks = [Task(*(task[key] for key in Task._fields)) for task in stored]
        self.text_column: str | None = getattr(config, "text_column", None)
        self.longest = most_tokens(model)
        self.texts_cut = 0  # how many have been longer than that
        self.fields = {
            f"{task.name}_{name}" if len(self.tasks) > 1 else name: kind
            for task in self.tasks
            for name, kind in answers.fields(task).items()
        }

    def predict(self, texts: Iterable[str]) -> list[dict[str, Any]]:
        """For each text: its `prediction`, `confidence`, `uncertainty` and `needs_review`.

        A number also has `low` and `high`. With several tasks, a key starts with its task's name.
        """
        if isinstance(texts, str | bytes):
            raise TypeError("texts is one string; expected a list of them")
        before = self.texts_cut
        columns = self.columns([_checked(at, text) for at, text in enumerate(texts)])
        self.report_cut(self.texts_cut - before)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def columns(self, texts: list[str]) -> dict[str, list[Any]]:
        """The same by field, of texts that are cleaned already."""
        by_task = zip(self.tasks, self.answers(texts), strict=True)
        columns = [column for task, found in by_task for column in found.columns(task)]
        return dict(zip(self.fields, columns, strict=True))

    def answers(self, texts: list[str]) -> list[Answers]:
        """One for each task."""
        parts = [self._answers(self.ids(chunk)) for chunk in list(tokens.chunks(texts)) or [[]]]
        return [Answers.joined(list(of_task)) for of_task in zip(*parts, strict=True)]

    def ids(self, texts: list[str]) -> list[Tensor]:
        """As the model reads them."""
        ids = self.encode(texts)
        self.texts_cut += sum(x.shape[0] > self.longest for x in ids)
        return truncated(ids, self.longest)

    def report_cut(self, count: int) -> None:
        if count:
            log.warning(
                "%d texts are longer than the model's %d tokens; their middles were not read",
                count,
                self.longest,
            )

    def batch_tokens(self) -> int:
        return batch_tokens(self.model.device)

    def _answers(self, ids: list[Tensor]) -> list[Answers]:
        with torch.inference_mode():
            out = self.model.predict(ids, batch_tokens=self.batch_tokens())
        return [Answers.of(task, out.get("tasks", {}).get(task.name, out)) for task in self.tasks]


def most_tokens(model: Any) -> int:
    """RoBERTa and its like count their positions from after the padding's id."""
    tables = [x for name, x in model.named_modules() if name.endswith("position_embeddings")]
    padding = getattr(tables[0], "padding_idx", None) if tables else None
    positions = getattr(model.config, "max_position_embeddings", _LONGEST)
    return positions if padding is None else positions - padding - 1


def _plain_task(config: Any) -> Task:
    """That of a model which was trained by other means than `train`."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if config.problem_type == "regression":
        return Task("label", "number", [])
    several = config.problem_type == "multi_label_classification"
    return Task("label", "labels" if several else "class", names)


def _checked(at: int, text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text {at} is a {type(text).__name__}; expected a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"text {at} is not valid Unicode: {error.reason}") from None
    return cleaned(text, "text")


def load_network(name: str) -> Any:
    """From a folder or the hub. No code that comes with it is run."""
    if os.path.exists(name) and not Path(name, "config.json").is_file():
        raise DataError(f"{name} has no config.json; expected a model's folder")
    try:
        return AutoModelForSequenceClassification.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The types depend on the hub's client, and on the file.
        where = "" if os.path.exists(name) else ", which is no folder here, from the hub"
        raise DataError(f"cannot load {name}{where}: {error}") from error


def load(name: str | os.PathLike[str], device: str | None = None) -> TextModel:
    chosen, name = device_named(device), os.fspath(name)
    model = load_network(name)
    if not isinstance(model, Predictor):
        raise DataError(f"{name} holds a {type(model).__name__}; fine-tune it with train --from")
    if model.main_input_name != "input_ids":
        raise DataError(f"{name} holds a {type(model).__name__}; expected a classifier of texts")
    return TextModel(model.to(chosen), tokens.load_tokenizer(name))


def is_from_scratch(model: Any) -> bool:
    return isinstance(model, hf.BayesianTransformerForSequenceClassification)
