"""Converted classifiers of texts, tokens, images and audio, which have calibrated predictions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._layers.uncertainty import RunningMoments
from bayesian_transformer.hf._convert import anatomy, branching
from bayesian_transformer.hf._convert.base import Converted, is_ours, replaced
from bayesian_transformer.hf._predict.inputs import Inputs, Rows
from bayesian_transformer.hf._predict.predictor import Predictor, fitted_parts
from bayesian_transformer.hf._predict.samples import Samples
from bayesian_transformer.hf._tasks.entries import read_config, refuse_several_numbers
from bayesian_transformer.hf._tasks.head import HeadWithDeviations
from bayesian_transformer.hf._tasks.kinds import Number, OneClass
from bayesian_transformer.hf._tasks.tasks import Tasks

_RAW = "bayesian_raw"  # a keyword of `forward`: the head's outputs, as they are
# The moments forget all but their last hundred batches or so, as they do in training.
_FITTED_ROWS, _MOST_FITTED_BATCHES, _FEWEST_FITTED_BATCHES = 32, 100, 20


class Classifier(Predictor, Converted):
    """In `predict`, `logits` are the passes' mean.

    `layer_uncertainty` is the variance over the passes of the last layer's attention.
    """

    _keep_in_fp32_modules_strict = ["calibrator", "generator.tau", "moments.state"]  # noqa: RUF012
    _reads_first_token: bool | None = None  # whether the head reads no other, once that is known

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self._tasks = self._configured_tasks()
        self._head_path = anatomy.head_of(self)
        if self._tasks.numbers:
            head = self._new_head(self._head().in_features, self._tasks)
            self.set_submodule(self._head_path, head)
        for name, part in fitted_parts(self._tasks).items():
            self.add_module(name, part)
        if self._stack is not None:
            read = self._read_attention()
            read.moments = RunningMoments(anatomy.heads_and_width(read)[1])
        self.register_load_state_dict_pre_hook(_complete_version_1)

    def _configured_tasks(self) -> Tasks:
        return read_config(self.config)

    def _new_head(self, features: int, tasks: Tasks) -> nn.Linear:
        head = super()._new_head(features, tasks)
        nn.init.normal_(head.weight, std=getattr(self.config, "initializer_range", 0.02))
        nn.init.zeros_(head.bias)
        return head

    def _set_tasks(self, tasks: Tasks, head: nn.Linear) -> None:
        super()._set_tasks(tasks, head)
        self.num_labels = tasks.width

    def _start_unfitted(self, absent: list[str]) -> None:
        stale = {name.partition(".")[0] for name in absent}
        in_head = any(name.startswith(f"{self._head_path}.") for name in absent)
        if not all(map(is_ours, absent)) or in_head or "calibrator" in stale:
            stale.update(("calibrator", "review"))  # These were fitted to what is gone.
        if in_head and isinstance(head := self._head(), HeadWithDeviations):
            head.reset_deviation()
        if any(name.endswith(".moments.state") for name in absent):
            self._moments().reset_parameters()
        for name, part in fitted_parts(self._tasks).items():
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

    def _read(self, input_ids: Any = None, **inputs: Any) -> Any:
        refuse_several_numbers(self.config)
        if not self._tasks.named and not self._tasks.numbers:
            # The stock `forward` sets `problem_type` from the first labels that it sees.
            self._tasks = self._configured_tasks()
        if self.main_input_name == "input_ids":
            return super()._read(input_ids=input_ids, **inputs)
        return Samples(self._named(input_ids, inputs), self.main_input_name, self.dtype)

    def _score_batch(self, batch: dict[str, Any], branch_layers: int) -> dict[str, Tensor]:
        batch = batch | {_RAW: True}
        first_token = branch_layers == 1 and self._head_reads_first_token(batch)
        run = self._new_run(branch_layers, first_token=first_token, scored=True)
        passes = self._passes(batch, run)["logits"]
        mean = passes.mean(1, dtype=torch.promote_types(passes.dtype, torch.float32))
        return {"logits": mean, "pass_logits": passes, **run.scores}

    def _head_reads_first_token(self, batch: dict[str, Any]) -> bool:
        """Tried once, on one sample: a head that reads another token gives NaN."""
        if self._reads_first_token is None:
            name = "inputs_embeds" if "inputs_embeds" in batch else self.main_input_name
            run = branching.Run(1, range(0), poison=True)
            logits = self._passes({name: batch[name][:1], _RAW: True}, run)["logits"]
            if run.tokens > 1:
                self._reads_first_token = bool(logits.isfinite().all())
        return bool(self._reads_first_token)

    def _read_attention(self) -> Any:
        """Fine-tuning makes the last layers forget what the task does not need, such as a topic."""
        return self._attentions()[2 * self._depth() // 3]

    def _moments(self) -> RunningMoments:
        return self._read_attention().moments

    def fit_unfamiliarity(self, input_ids: Rows | None = None, *more: Any, **inputs: Any) -> None:
        """Fits the moments of the model's features to the training inputs, in place of any earlier.

        It reads at most 3,200 of them, at random.
        """
        named = dict(zip(("attention_mask", "token_type_ids"), more, strict=False))
        inputs.pop("labels", None)
        rows, moments = self._read(input_ids, **named, **inputs), self._moments()
        if not len(rows):
            raise ValueError(f"{self.main_input_name} has no rows; expected the training inputs")
        # The scale of the scores is learnt from each batch's distance from those before it.
        size = min(max(len(rows) // _FEWEST_FITTED_BATCHES, 1), _FITTED_ROWS)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        before = moments.state.clone()
        moments.reset_parameters()
        try:
            for picked in order.split(size)[:_MOST_FITTED_BATCHES]:
                for batch in rows.at(picked):
                    run = branching.Run(1, range(0), fitting=True)
                    self._passes(self._on_device(batch) | {_RAW: True}, run)
        except BaseException:
            moments.state.copy_(before)
            raise
        self._learn_markers(rows)


class TokenClassifier(Classifier):
    _labels_tokens, _reads_first_token = True, False

    def _configured_tasks(self) -> Tasks:
        if self.config.tasks is not None:
            raise ValueError(
                f"the config's tasks is {self.config.tasks!r}; expected None in a token classifier"
            )
        return Tasks.of_classes(self.config.num_labels)

    def _read(self, input_ids: Any = None, **inputs: Any) -> Inputs:
        problem = self.config.problem_type
        if self.config.num_labels < 2 or problem not in (None, OneClass.problem_type):
            raise ValueError(
                f"the model has {self.config.num_labels} labels and problem_type {problem!r}; "
                "predict needs one class out of 2 or more. Use passes() instead."
            )
        return super()._read(input_ids, **inputs)


def _complete_version_1(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}calibrator.temperature" in state and f"{prefix}review.bits" not in state:
        state.update(fitted_parts(model._tasks)["review"].state_dict(prefix=f"{prefix}review."))
        for name, value in model.state_dict().items():
            if ".deviation." in name or ".moments." in name:
                state.setdefault(prefix + name, torch.zeros_like(value))
