"""Converted models: the stock classes, with a position bias in every attention module."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bayesian_transformer._common import validate
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer._common.modes import evaluating
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer.calibration import TemperatureScaler
from bayesian_transformer.hf._convert.attention import BRANCHED, branch
from bayesian_transformer.hf._convert.config import (
    BayesianBertConfig,
    BayesianDistilBertConfig,
    layer_config,
)

_TARGETS = ("labels", "start_positions", "end_positions")
_TOKENIZED = ("input_ids", "attention_mask", "token_type_ids")
_HEAD = "classifier.weight"


class _Converted(nn.Module):
    config: Any
    base_model: Any
    _blocks_path: str
    _attention_path: str

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        settings = layer_config(config)
        super().__init__(config, *args, **kwargs)
        self._k = settings.k_permutations
        for index, block in enumerate(self.base_model.get_submodule(self._blocks_path)):
            attention = block.get_submodule(self._attention_path)
            attention.averaging, attention.block_index = PermutationAveraging(settings), index
            nn.init.zeros_(attention.averaging.position_bias)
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
        # A new head has no temperature yet: the checkpoint's is missing, or is the old head's.
        if hasattr(model, "calibrator") and {"calibrator.temperature", _HEAD} & set(absent):
            model.calibrator = TemperatureScaler().to(model.device)
        return (model, info) if output_loading_info else model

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
        if validate.count("branch_layers", branch_layers) > depth:
            raise ValueError(f"branch_layers is {branch_layers}; expected 1 to {depth}")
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


class _Classifier(_Converted):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.calibrator = TemperatureScaler()

    def predict(
        self, input_ids: Tensor | None = None, *, branch_layers: int = 1, **inputs: Any
    ) -> dict[str, Any]:
        """Calibrated `probs`, their `uncertainty` in nats, and the `logits` to calibrate on."""
        problem = getattr(self.config, "problem_type", None)
        if self.config.num_labels < 2 or problem not in (None, "single_label_classification"):
            raise ValueError(
                f"the model has {self.config.num_labels} labels and problem_type {problem!r}; "
                "predict needs one class out of 2 or more. Use passes() instead."
            )
        logits = self.passes(input_ids, branch_layers=branch_layers, **inputs)["logits"]
        # Passes can be so close that fp32 would round the difference of their entropies to noise.
        logits = logits.float() if logits.is_mps else logits.double()
        probs = self.calibrator(logits).softmax(-1)
        uncertainty = decompose_uncertainty(probs, dim=1)
        return {
            "probs": probs.mean(1).float(),
            "uncertainty": {name: value.float() for name, value in uncertainty.items()},
            "logits": logits.mean(1).float(),
        }


_FAMILIES = {
    "Bert": (BayesianBertConfig, "encoder.layer", "attention.self"),
    "DistilBert": (BayesianDistilBertConfig, "transformer.layer", "attention"),
}
_HEADS = {
    "Model": _Converted,
    "ForSequenceClassification": _Classifier,
    "ForTokenClassification": _Classifier,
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
