"""`predict` and the methods that fit its parts, for any model that gives logits for each pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._common import validate
from bayesian_transformer._common.modes import evaluating
from bayesian_transformer.calibration import (
    IntervalRule,
    ReviewThreshold,
    TemperatureScaler,
    _checks,
)
from bayesian_transformer.hf._predict.answers import answers
from bayesian_transformer.hf._predict.fitting import Levels, fit_rule, fit_temperature
from bayesian_transformer.hf._predict.inputs import Inputs, Rows, check_rows
from bayesian_transformer.hf._predict.ragged import read_rows
from bayesian_transformer.hf._predict.review import Rule, StoredThreshold
from bayesian_transformer.hf._tasks.head import new_head
from bayesian_transformer.hf._tasks.kinds import IGNORED_LABEL, Number
from bayesian_transformer.hf._tasks.tasks import Tasks

_BATCH_TOKENS = 2048


def fitted_parts(tasks: Tasks) -> dict[str, nn.Module]:
    """The modules that a `Predictor` holds, before anything is fitted."""
    scalers = [TemperatureScaler() for _ in tasks]
    return {
        "calibrator": scalers[0] if len(tasks) == 1 else nn.ModuleList(scalers),
        "review": StoredThreshold(tasks),
    }


def checked_branch_layers(branch_layers: int, depth: int) -> int:
    if validate.count("branch_layers", branch_layers) > depth:
        raise ValueError(f"branch_layers is {branch_layers}; expected 1 to {depth}")
    return int(branch_layers)


class Predictor(nn.Module):
    """A mixin for a model of transformers that holds `fitted_parts` and defines `_score_batch`.

    Its methods take a tokenizer's output for any number of texts, padded or not:
    `model.predict(**tokenizer(texts))`. What they fit saves with the model.
    """

    config: Any
    device: Any
    dtype: Any
    calibrator: Any  # a TemperatureScaler, or with several tasks a ModuleList of one for each
    review: StoredThreshold
    _tasks: Tasks
    _depth: Callable[[], int]  # how many layers can be branched
    _head_path = "classifier"  # of the linear map that gives the logits
    _labels_tokens = False  # whether each token gets a class, and not each text

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.register_load_state_dict_post_hook(_adopt_threshold)

    def _score_batch(self, batch: dict[str, Any], branch_layers: int) -> dict[str, Tensor]:
        """The head's `logits` (B, ..., C) and `pass_logits` (B, k, ..., C); `layer_uncertainty`."""
        raise NotImplementedError

    def _mixed(self, scored: dict[str, Tensor]) -> dict[str, Tensor]:
        """A model that has a second source of logits mixes it in here, and fits the mix below."""
        return scored

    def _fit_mix(self, scored: dict[str, Tensor], table: Tensor) -> None:
        pass

    def _own_scores(self, texts: Inputs) -> dict[str, Tensor]:
        """Those that need no forward pass."""
        return {}

    def _new_head(self, features: int, tasks: Tasks) -> nn.Linear:
        return new_head(features, tasks)

    def _set_tasks(self, tasks: Tasks, head: nn.Linear) -> None:
        """With nothing calibrated."""
        self._tasks = tasks
        self.set_submodule(self._head_path, head)
        for name, part in fitted_parts(tasks).items():
            self.add_module(name, part.to(self.device, self.dtype).train(self.training))

    def _head(self) -> Any:
        if not self._head_path:
            raise ValueError(f"{type(self).__name__} has no linear head; expected a classifier")
        return self.get_submodule(self._head_path)

    def _scalers(self) -> list[TemperatureScaler]:
        return list(self.calibrator) if len(self._tasks) > 1 else [self.calibrator]

    def _read(self, **inputs: Any) -> Inputs:
        return Inputs(inputs, self._vocab_size(), getattr(self.config, "pad_token_id", None))

    def _calibrated_logits(self, logits: Tensor) -> Tensor:
        """What `forward` returns, so that every route to a probability gives the fitted one."""
        if not self.training and len(self._tasks) == 1 and not self._tasks.numbers:
            return logits / self.calibrator.temperature.to(logits.device)
        if not self.training:
            parts = []
            for task, scaler in zip(self._tasks.each, self._scalers(), strict=True):
                own, temperature = logits[..., task.logits], scaler.temperature.to(logits.device)
                parts.append(own if isinstance(task, Number) else own / temperature)
            return torch.cat(parts, dim=-1)
        if logits.requires_grad and validate.is_traced():  # where a hook cannot go
            self._forget_calibration()
        elif logits.requires_grad:
            logits.register_hook(lambda _: self._forget_calibration())
        return logits

    def _forget_calibration(self) -> None:
        """For when the weights are about to change. The threshold's seal sees to itself."""
        for scaler in self._scalers():
            scaler.temperature.fill_(1)

    def _rules(self) -> dict[str, Rule]:
        return dict(zip((task.name for task in self._tasks), self.review.read(self), strict=False))

    @property
    def review_thresholds(self) -> dict[str, ReviewThreshold]:
        """What `fit_review_threshold` chose for each task. Empty unless it still applies."""
        return {name: rule.threshold for name, rule in self._rules().items()}

    @property
    def review_threshold(self) -> ReviewThreshold | None:
        """The same for a model with one task, or None."""
        rules = self.review.read(self)
        return rules[0].threshold if len(rules) == 1 else None

    @property
    def interval_rules(self) -> dict[str, IntervalRule]:
        """The same for each number's interval."""
        return {name: rule.interval for name, rule in self._rules().items() if rule.interval}

    def predict(
        self,
        input_ids: Rows | None = None,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
        *,
        labels: Rows | None = None,
        batch_tokens: int = _BATCH_TOKENS,
        branch_layers: int = 1,
        **inputs: Any,
    ) -> dict[str, Any]:
        """Takes k passes through the last `branch_layers` layers to the head, in `eval()`.

        `labels` is ignored, so that a training batch can be passed whole.

        Returns, with a row for each text:
            probs: the mean over the passes of the calibrated probabilities.
            uncertainty: `total` (the entropy of `probs`), `aleatoric` (the passes' mean entropy)
                and `epistemic` (their difference), in nats.
            logits, pass_logits: before calibration; one set, (N, C), and the passes', (N, k, C).
            layer_uncertainty: the last layer's own score.
            unfamiliarity: only after `fit_unfamiliarity`, or a converted model's fine-tuning.
            needs_review: only after `fit_review_threshold`, with the same `branch_layers`.
            tasks: only with `config.tasks`. By name, each task's `probs`, `uncertainty` and
                `needs_review`, which are at the top level only if there is one task. A number has
                `value` for `probs`, its deviation as `uncertainty`, and with `needs_review` the
                ends `low` and `high`: all in its own units, as float64.
        """
        masks = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        texts = self._read(input_ids=input_ids, **masks, **inputs)
        out: dict[str, Any] = self._mixed(self._score(texts, batch_tokens, branch_layers))
        blank = self._blank(texts)
        fitted_for = getattr(self.config, "review_branch_layers", 1)
        rules = self._rules() if branch_layers == fitted_for else {}
        real = texts.real() if self._labels_tokens else None
        by_task = {
            task.name: answers(task, scaler, rules.get(task.name), out, blank, real)
            for task, scaler in zip(self._tasks, self._scalers(), strict=True)
        }
        del out["pass_deviations"]
        out = {name: self._tasks.in_units(x) if "logits" in name else x for name, x in out.items()}
        out |= self._own_scores(texts)
        if (strange := out.get("unfamiliarity")) is not None:
            out["unfamiliarity"] = strange.clamp(min=1).where(blank, strange)
        if len(by_task) == 1:
            out |= by_task[self._tasks[0].name]
        return out | {"tasks": by_task} if self._tasks.named else out

    def calibrate(self, input_ids: Rows | None = None, *, labels: Rows, **inputs: Any) -> Any:
        """Fits and returns the temperature of `predict`, on texts that were not trained on.

        It first fits the mix with any n-grams. It forgets the review threshold, which was chosen
        for the old temperature. With several tasks it returns a dict, by name.
        """
        scored, table, _ = self._labelled(labels, input_ids=input_ids, **inputs)
        self._fit_mix(scored, table)
        scored = self._mixed(scored)
        for task, scaler in zip(self._tasks, self._scalers(), strict=True):
            fit_temperature(task, scaler, scored, table)
        self.review.clear()
        return self._by_task([scaler.temperature.item() for scaler in self._scalers()])

    def fit_review_threshold(
        self,
        input_ids: Rows | None = None,
        *,
        labels: Rows,
        max_error_rate: float,
        confidence: float = 0.95,
        coverage: float = 0.9,
        **inputs: Any,
    ) -> Any:
        """Sets which texts `predict` marks `needs_review`: see `calibration.review_threshold`.

        The texts must not have been used to train, tune or calibrate. A number gets an interval of
        that `coverage`, and its most uncertain `max_error_rate` of texts go to review.
        It returns the `ReviewThreshold`, or with several tasks a dict of them.
        """
        given = (max_error_rate, confidence, coverage)
        levels = Levels(*map(_checks.fraction, Levels._fields, given))
        scored, table, text = self._labelled(labels, input_ids=input_ids, **inputs)
        if self._labels_tokens:  # The bound needs independent rows, which a text's tokens are not.
            picked = _one_of_each(text)
            scored, table = {"pass_logits": scored["pass_logits"][picked]}, table[picked]
        self._learn_markers(self._read(input_ids=input_ids, **_of_model(inputs)))
        scored, rules = self._mixed(scored), []
        for task, scaler in zip(self._tasks, self._scalers(), strict=True):
            rules.append(fit_rule(task, scaler, scored, table, levels))
        self.review.write(rules, self)
        self.config.review_branch_layers = int(inputs.get("branch_layers", 1))
        return self._by_task([rule.threshold for rule in rules])

    def _by_task(self, values: list[Any]) -> Any:
        names = [task.name for task in self._tasks]
        return values[0] if len(values) == 1 else dict(zip(names, values, strict=True))

    def _learn_markers(self, texts: Inputs) -> None:
        if markers := texts.markers():
            self.config.marker_token_ids = sorted(
                {*markers, *getattr(self.config, "marker_token_ids", ())}
            )

    def _blank(self, texts: Inputs) -> Tensor:
        """(N,): whether a text has no token but those that the tokenizer puts around every one."""
        return texts.blank(getattr(self.config, "marker_token_ids", [])).to(self.device)

    def _vocab_size(self) -> int:
        embeddings = self.get_input_embeddings()  # type: ignore[operator]
        return getattr(embeddings, "num_embeddings", self.config.vocab_size)

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {
            name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in batch.items()
        }

    @torch.no_grad()
    def _score(self, texts: Inputs, batch_tokens: int, branch_layers: int) -> dict[str, Tensor]:
        batch_tokens = validate.count("batch_tokens", batch_tokens)
        branch_layers = checked_branch_layers(branch_layers, self._depth())
        # With no texts, one empty text gives the shapes.
        batches = (texts if len(texts) else self._read(input_ids=[[]])).batches(batch_tokens)
        order, scored = [], []
        with evaluating(self):
            for rows, batch in batches:
                order.append(rows)
                scored.append(self._score_batch(self._on_device(batch), branch_layers))
        real = texts.real().to(self.device) if self._labels_tokens else None
        restore = torch.cat(order).argsort()[: len(texts)].to(self.device)
        wide, out = torch.promote_types(self.dtype, torch.float32), {}
        for name in scored[0]:
            parts = [batch[name].to(wide) for batch in scored]
            if real is None or "logits" not in name:
                out[name] = torch.cat(parts)[restore]
                continue
            padded = [nn.functional.pad(x, (0, 0, 0, real.shape[1] - x.shape[-2])) for x in parts]
            kept = real[:, None, :, None] if name == "pass_logits" else real[:, :, None]
            out[name] = torch.cat(padded)[restore].where(kept, 0)
        out["logits"] = self._tasks.split(out["logits"])[0]
        out["pass_logits"], out["pass_deviations"] = self._tasks.split(out["pass_logits"])
        return out

    def _labelled(
        self, labels: Any, batch_tokens: int = _BATCH_TOKENS, branch_layers: int = 1, **inputs: Any
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The scores, the table of labels, and the text's number: by text, or by labelled token."""
        texts = self._read(**inputs)
        if not self._labels_tokens:
            scored = self._score(texts, batch_tokens, branch_layers)
            return scored, self._table(labels, scored), torch.arange(len(texts))
        rows = read_rows("labels", labels)
        check_rows("labels", rows, texts.lengths)
        labels = rows.padded()
        counted = texts.real() & (labels != IGNORED_LABEL)
        passes = self._score(texts, batch_tokens, branch_layers)["pass_logits"].cpu()
        scored = {"pass_logits": passes.transpose(1, 2)[counted]}
        return scored, self._table(labels[counted], scored), counted.nonzero()[:, 0]

    def _table(self, labels: Any, scored: dict[str, Tensor]) -> Tensor:
        rows = len(scored["pass_logits"])
        if not rows and not self._tasks.named:
            raise ValueError("input_ids has no labelled row; expected some held-out texts")
        return self._tasks.read_any(labels, rows)


def _of_model(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in inputs.items() if name not in ("batch_tokens", "branch_layers")}


def _adopt_threshold(model: Any, _: Any) -> None:
    model.review.adopt(model)


def _one_of_each(groups: Tensor) -> Tensor:
    """A random index into each run of equal numbers. It is the same in every call."""
    sizes = groups.unique_consecutive(return_counts=True)[1]
    shares = torch.rand(len(sizes), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return sizes.cumsum(0) - sizes + (shares * sizes).long()
