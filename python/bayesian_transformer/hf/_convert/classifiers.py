"""Converted sequence and token classifiers, which have calibrated predictions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer.hf._convert.attention import ON_SPREAD
from bayesian_transformer.hf._convert.base import Converted, is_ours, replaced
from bayesian_transformer.hf._predict.inputs import Inputs
from bayesian_transformer.hf._predict.predictor import Predictor, fitted_parts
from bayesian_transformer.hf._tasks.entries import read_config, refuse_several_numbers
from bayesian_transformer.hf._tasks.head import HeadWithDeviations
from bayesian_transformer.hf._tasks.kinds import Number, OneClass
from bayesian_transformer.hf._tasks.tasks import Tasks

_RAW = "bayesian_raw"  # a keyword of `forward`: the head's outputs, as they are


class Classifier(Predictor, Converted):
    """In `predict`, `logits` are the passes' mean.

    `layer_uncertainty` is the variance over the passes of the last layer's attention.
    """

    _keep_in_fp32_modules_strict = ["calibrator", "generator.tau"]  # noqa: RUF012

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self._tasks = self._configured_tasks()
        if self._tasks.numbers:
            self.classifier = self._new_head(self.classifier.in_features, self._tasks)
        for name, part in fitted_parts(config.vocab_size, self._tasks).items():
            self.add_module(name, part)
        self.register_load_state_dict_pre_hook(_complete_version_1)

    def _configured_tasks(self) -> Tasks:
        return read_config(self.config)

    def _new_head(self, features: int, tasks: Tasks) -> nn.Linear:
        head = super()._new_head(features, tasks)
        nn.init.normal_(head.weight, std=self.config.initializer_range)
        nn.init.zeros_(head.bias)
        return head

    def _set_tasks(self, tasks: Tasks, head: nn.Linear) -> None:
        super()._set_tasks(tasks, head)
        self.num_labels = tasks.width

    def _start_unfitted(self, absent: list[str]) -> None:
        stale = {name.partition(".")[0] for name in absent}
        if not all(map(is_ours, absent)) or stale & {"calibrator", "classifier"}:
            stale.update(("calibrator", "review"))  # These were fitted to what is gone.
        if isinstance(self.classifier, HeadWithDeviations) and "classifier" in stale:
            self.classifier.reset_deviation()
        for name, part in fitted_parts(self.config.vocab_size, self._tasks).items():
            if name in stale:
                self.add_module(name, part.to(self.device).train(self.training))

    def _forward(self, stock: Callable[..., Any], inputs: dict[str, Any], n_items: Any) -> Any:
        tasks, labels = self._tasks, inputs.get("labels")
        if inputs.pop(_RAW, False):
            return stock(self, **inputs)
        if not tasks.named and not tasks.numbers:  # The stock loss serves.
            outputs = super()._forward(stock, inputs, n_items)
            return replaced(outputs, labels is not None, self._calibrated_logits)
        as_dict = inputs.get("return_dict")
        outputs = stock(self, **inputs | {"labels": None, "return_dict": True})
        logits, deviations = tasks.split(outputs.logits)
        logits, loss = self._calibrated_logits(logits), None
        if labels is not None:
            self._settle_problem_type()
            table = tasks.read(labels, len(logits))
            by_row = tasks.losses(logits, table, deviations if self.training else None)
            loss = tasks.mean(by_row, labels, n_items)
        outputs = type(outputs)(**{**outputs, "loss": loss, "logits": tasks.in_units(logits)})
        as_dict = self.config.return_dict if as_dict is None else as_dict
        return outputs if as_dict else outputs.to_tuple()

    def _settle_problem_type(self) -> None:
        """As the stock `forward` does once it sees labels, so that `pipeline` returns a number."""
        problem = self.config.problem_type
        if self._tasks.named or problem == Number.problem_type:
            return
        if problem is not None:
            raise ValueError(
                f"problem_type is {problem!r}, but the model was made for a number; set it before "
                "converting or loading"
            )
        self.config.problem_type = Number.problem_type

    def _read(self, **inputs: Any) -> Inputs:
        refuse_several_numbers(self.config)
        if not self._tasks.named and not self._tasks.numbers:
            # The stock `forward` sets `problem_type` from the first labels that it sees.
            self._tasks = self._configured_tasks()
        return super()._read(**inputs)

    def _score_batch(self, batch: dict[str, Any], branch_layers: int) -> dict[str, Tensor]:
        spreads: list[Tensor] = []
        options: dict[str, Any] = {
            ON_SPREAD: spreads.append,
            _RAW: True,
            "branch_layers": branch_layers,
        }
        passes = self.passes(**batch, **options)["logits"]
        mean = passes.mean(1, dtype=torch.promote_types(passes.dtype, torch.float32))
        return {"logits": mean, "pass_logits": passes, "layer_uncertainty": spreads[0]}


class TokenClassifier(Classifier):
    _labels_tokens = True

    def _configured_tasks(self) -> Tasks:
        if self.config.tasks is not None:
            raise ValueError(
                f"the config's tasks is {self.config.tasks!r}; expected None in a token classifier"
            )
        return Tasks.of_classes(self.config.num_labels)

    def _read(self, **inputs: Any) -> Inputs:
        problem = self.config.problem_type
        if self.config.num_labels < 2 or problem not in (None, OneClass.problem_type):
            raise ValueError(
                f"the model has {self.config.num_labels} labels and problem_type {problem!r}; "
                "predict needs one class out of 2 or more. Use passes() instead."
            )
        return super()._read(**inputs)


def _complete_version_1(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}calibrator.temperature" in state and f"{prefix}review.bits" not in state:
        parts = fitted_parts(model.config.vocab_size, model._tasks)
        for name in ("review", "token_counts"):
            state.update(parts[name].state_dict(prefix=f"{prefix}{name}."))
        for name, weight in model.named_parameters():
            if name.startswith("classifier.deviation."):
                state.setdefault(prefix + name, torch.zeros_like(weight))
