"""What every converted model adds to its stock class: a position bias in each attention module."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._common.modes import evaluating
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer.hf._convert.attention import BRANCHED, branch
from bayesian_transformer.hf._convert.config import FORMAT_VERSION, layer_config
from bayesian_transformer.hf._predict.predictor import checked_branch_layers
from bayesian_transformer.hf._tasks.kinds import IGNORED_LABEL

_TARGETS = ("labels", "start_positions", "end_positions")
_TOKENIZED = ("input_ids", "attention_mask", "token_type_ids")
_SINCE_VERSION_2 = re.compile(
    r"^(review|token_counts|classifier\.deviation)\.|\.averaging\.(format_version|spread)$"
)


class Converted(nn.Module):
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
            config.bayesian_format_version, config.tasks = FORMAT_VERSION, None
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

    def _forward(self, stock: Callable[..., Any], inputs: dict[str, Any], n_items: Any) -> Any:
        """The stock loss is a mean over the batch, where Trainer expects its share of `n_items`."""
        outputs, labels = stock(self, **inputs), inputs.get("labels")
        if labels is None or n_items is None:
            return outputs
        share = (labels != IGNORED_LABEL).sum() / torch.as_tensor(n_items).to(labels.device)
        return replaced(outputs, 0, lambda loss: torch.where(share > 0, loss * share, 0))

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


def replaced(outputs: Any, index: int, change: Callable[[Tensor], Tensor]) -> Any:
    """`outputs` is a tuple or a ModelOutput."""
    if isinstance(outputs, tuple):
        return (*outputs[:index], change(outputs[index]), *outputs[index + 1 :])
    outputs[list(outputs.keys())[index]] = change(outputs[index])
    return outputs


def is_ours(name: str) -> bool:
    ours = {"averaging", "calibrator", "review", "token_counts", "deviation"}
    return not ours.isdisjoint(name.split("."))
