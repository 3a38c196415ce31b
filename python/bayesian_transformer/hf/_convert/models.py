"""Converted models: the stock classes, with a position bias in every attention module."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bayesian_transformer._common.modes import evaluating
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer.hf._convert.attention import BRANCHED, ON_SPREAD, branch
from bayesian_transformer.hf._convert.config import (
    FORMAT_VERSION,
    BayesianBertConfig,
    BayesianDistilBertConfig,
    layer_config,
)
from bayesian_transformer.hf._predict.inputs import IGNORED_LABEL, Inputs
from bayesian_transformer.hf._predict.predictor import (
    Predictor,
    checked_branch_layers,
    fitted_parts,
)

_TARGETS = ("labels", "start_positions", "end_positions")
_RAW = "bayesian_raw"  # a keyword of `forward`: leave the temperature out
_TOKENIZED = ("input_ids", "attention_mask", "token_type_ids")
_SINCE_VERSION_2 = re.compile(r"^(review|token_counts)\.|\.averaging\.(format_version|spread)$")


class _Converted(nn.Module):
    config: Any
    base_model: Any
    _keys_to_ignore_on_load_missing: Any
    _blocks_path: str
    _attention_path: str

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        settings = layer_config(config)
        stored_version = config.bayesian_format_version
        if stored_version == 1:  # The caller's config still describes the caller's folder.
            config = copy.deepcopy(config)
            config.bayesian_format_version = FORMAT_VERSION
        super().__init__(config, *args, **kwargs)
        self._stored_version = stored_version
        if self._stored_version < 2:
            ignored = self._keys_to_ignore_on_load_missing or ()
            self._keys_to_ignore_on_load_missing = {*ignored, _SINCE_VERSION_2.pattern}
        self._k = settings.k_permutations
        for index, block in enumerate(self.base_model.get_submodule(self._blocks_path)):
            attention = block.get_submodule(self._attention_path)
            attention.averaging, attention.block_index = PermutationAveraging(settings), index
            nn.init.zeros_(attention.averaging.position_bias)
            if self._stored_version < 2:
                attention.averaging.expect_version_1()
            hook = functools.partial(branch, index, self._k)
            block.register_forward_pre_hook(hook, with_kwargs=True)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers, but a missing position bias is an error."""
        load = super().from_pretrained  # type: ignore[misc]
        model, info = load(*args, output_loading_info=True, **kwargs)
        absent = [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]
        unmatched = sorted(n for n in [*absent, *info["unexpected_keys"]] if ".averaging." in n)
        if unmatched:
            raise ValueError(
                f"{unmatched[0]} does not match between the checkpoint and its config; expected "
                "a whole converted model, with the settings that it was saved with"
            )
        # The loader itself runs no module's checks or upgrades.
        state = {name: x for name, x in model.state_dict().items() if is_ours(name)}
        if model._stored_version < 2:
            state = {name: x for name, x in state.items() if not _SINCE_VERSION_2.search(name)}
        model.load_state_dict({n: x for n, x in state.items() if n not in absent}, strict=False)
        model._start_unfitted(absent)
        return (model, info) if output_loading_info else model

    def _start_unfitted(self, absent: list[str]) -> None:
        """Called after loading, with the keys that were left as raw memory."""

    def _finish(self, outputs: Any, labels: Tensor | None, n_items: Any, raw: bool) -> Any:
        """The stock loss is a mean over the batch, where Trainer expects its share of `n_items`."""
        if labels is None or n_items is None:
            return outputs
        share = (labels != IGNORED_LABEL).sum() / torch.as_tensor(n_items).to(labels.device)
        return _replaced(outputs, 0, lambda loss: torch.where(share > 0, loss * share, 0))

    def set_attn_implementation(self, attn_implementation: Any, *_: Any, **__: Any) -> None:
        self.config._attn_implementation = attn_implementation  # It refuses all but its own.

    @torch.no_grad()
    def passes(
        self, input_ids: Tensor | None = None, *, branch_layers: int = 1, **inputs: Any
    ) -> dict[str, Tensor]:
        """The tensors that `forward` returns, as (B, k, ...), in `eval()` and without gradients.

        The last `branch_layers` layers run once for each pass. Earlier ones pass on their mean.
        """
        depth = self.config.num_hidden_layers
        branch_layers = checked_branch_layers(branch_layers, self.config)
        inputs = {name: value for name, value in inputs.items() if name not in _TARGETS}
        for name, value in {"input_ids": input_ids, **inputs}.items():
            if name in _TOKENIZED and not isinstance(value, Tensor | None):
                raise TypeError(
                    f"{name} is a {type(value).__name__}; expected a tensor: call the tokenizer "
                    'with padding=True, return_tensors="pt"'
                )
        inputs |= {BRANCHED: range(depth - branch_layers, depth), "return_dict": True}
        with evaluating(self):
            outputs = self(input_ids, **inputs)
        return {
            name: value.unflatten(0, (self._k, -1)).transpose(0, 1)
            for name, value in outputs.items()
            if isinstance(value, Tensor)
        }


class _Classifier(Predictor, _Converted):
    """In `predict`, `logits` are the passes' mean.

    `layer_uncertainty` is the variance over the passes of the last layer's attention.
    """

    _keep_in_fp32_modules_strict = ["calibrator", "generator.tau"]  # noqa: RUF012

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        for name, part in fitted_parts(config.vocab_size).items():
            self.add_module(name, part)
        self.register_load_state_dict_pre_hook(_complete_version_1)

    def _start_unfitted(self, absent: list[str]) -> None:
        stale = {name.partition(".")[0] for name in absent}
        if (
            not all(map(is_ours, absent)) or "calibrator" in stale
        ):  # These were fitted to what is gone.
            stale.update(("calibrator", "review"))
        for name, part in fitted_parts(self.config.vocab_size).items():
            if name in stale:
                self.add_module(name, part.to(self.device).train(self.training))

    def _finish(self, outputs: Any, labels: Tensor | None, n_items: Any, raw: bool) -> Any:
        outputs = super()._finish(outputs, labels, n_items, raw)
        return outputs if raw else _replaced(outputs, labels is not None, self._calibrated_logits)

    def _read(self, **inputs: Any) -> Inputs:
        problem = getattr(self.config, "problem_type", None)
        if self.config.num_labels < 2 or problem not in (None, "single_label_classification"):
            raise ValueError(
                f"the model has {self.config.num_labels} labels and problem_type {problem!r}; "
                "predict needs one class out of 2 or more. Use passes() instead."
            )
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


class _TokenClassifier(_Classifier):
    _labels_tokens = True


def _replaced(outputs: Any, index: int, change: Callable[[Tensor], Tensor]) -> Any:
    """`outputs` is a tuple or a ModelOutput."""
    if isinstance(outputs, tuple):
        return (*outputs[:index], change(outputs[index]), *outputs[index + 1 :])
    outputs[list(outputs.keys())[index]] = change(outputs[index])
    return outputs


def _finishing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """With the stock signature, from which Trainer learns the columns that a model takes."""
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        n_items, raw = kwargs.pop("num_items_in_batch", None), kwargs.pop(_RAW, False)
        labels = (dict(zip(names, args, strict=False)) | kwargs).get("labels")
        return self._finish(stock(self, *args, **kwargs), labels, n_items, raw)

    return forward


def is_ours(name: str) -> bool:
    return not {"averaging", "calibrator", "review", "token_counts"}.isdisjoint(name.split("."))


def _complete_version_1(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}calibrator.temperature" in state and f"{prefix}review.bits" not in state:
        parts = fitted_parts(model.config.vocab_size)
        for name in ("review", "token_counts"):
            state.update(parts[name].state_dict(prefix=f"{prefix}{name}."))


_FAMILIES = {
    "Bert": (BayesianBertConfig, "encoder.layer", "attention.self"),
    "DistilBert": (BayesianDistilBertConfig, "transformer.layer", "attention"),
}
_HEADS = {
    "Model": _Converted,
    "ForSequenceClassification": _Classifier,
    "ForTokenClassification": _TokenClassifier,
    "ForMultipleChoice": _Converted,
    "ForQuestionAnswering": _Converted,
    "ForMaskedLM": _Converted,
}


def _define(family: str, head: str) -> type[Any]:
    config, blocks, attention = _FAMILIES[family]
    converted = type(
        f"Bayesian{family}{head}",
        (_HEADS[head], getattr(transformers, family + head)),
        {
            "__module__": __name__,
            "config_class": config,
            "forward": _finishing(getattr(transformers, family + head).forward),
            "_blocks_path": blocks,
            "_attention_path": attention,
        },
    )
    globals()[converted.__name__] = converted  # pickle finds classes by name
    auto = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
    auto.register(config, converted)
    return converted


CONVERTED_CLASSES = {
    getattr(transformers, family + head): _define(family, head)
    for family in _FAMILIES
    for head in _HEADS
}
