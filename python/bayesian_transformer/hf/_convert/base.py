"""What every converted model adds to its stock class: a position bias in each attention module."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._common.modes import evaluating
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer.hf._adapters import Adaptable
from bayesian_transformer.hf._convert import anatomy, branching
from bayesian_transformer.hf._convert.attention import IMPLEMENTATION
from bayesian_transformer.hf._convert.config import FORMAT_VERSION, layer_config
from bayesian_transformer.hf._predict.predictor import checked_branch_layers
from bayesian_transformer.hf._tasks.kinds import IGNORED_LABEL

_TARGETS = ("labels", "start_positions", "end_positions")
_TOKENIZED = ("input_ids", "attention_mask", "token_type_ids")
_SINCE_VERSION_2 = re.compile(
    r"^review\.|\.(deviation|moments)\.|\.averaging\.(format_version|spread)$"
)


class Converted(Adaptable):
    config: Any
    main_input_name: str
    _keys_to_ignore_on_load_missing: Any

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        settings = layer_config(config)
        stored_version = config.bayesian_format_version
        if stored_version == 1:  # The caller's config still describes the caller's folder.
            config = copy.deepcopy(config)
            config.bayesian_format_version, config.tasks = FORMAT_VERSION, None
        for name in config.sub_configs:
            if (part := getattr(config, name, None)) is not None:
                part._attn_implementation = IMPLEMENTATION
        super().__init__(config, *args, **kwargs)
        self._stored_version = stored_version
        if self._stored_version < 2:
            ignored = self._keys_to_ignore_on_load_missing or ()
            self._keys_to_ignore_on_load_missing = {*ignored, _SINCE_VERSION_2.pattern}
        self._k = settings.k_permutations
        attentions = anatomy.self_attentions(self)
        self._attention_paths = list(attentions)
        self._stack = anatomy.stack_of(self, self._attention_paths)
        for attention in anatomy.every_attention(self).values():
            attention.is_converted = True
        for index, attention in enumerate(attentions.values()):
            sized = layer_config(config, *anatomy.heads_and_width(attention))
            attention.averaging, attention.block_index = PermutationAveraging(sized), index
            nn.init.zeros_(attention.averaging.position_bias)
            if self._stored_version < 2:
                attention.averaging.expect_version_1()
        if self._stack is not None:
            branching.add_hooks(self, self._stack)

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

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Under the modules' own names: `Trainer` would skip renamed weights as it resumes."""
        save = super().save_pretrained  # type: ignore[misc]
        return save(*args, **{"save_original_format": False} | kwargs)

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

    def passes(
        self, input_ids: Tensor | None = None, *, branch_layers: int = 1, **inputs: Any
    ) -> dict[str, Tensor]:
        """The tensors that `forward` returns, as (B, k, ...), in `eval()` and without gradients.

        The last `branch_layers` layers run once for each pass. Earlier ones pass on their mean.
        For images or audio, the first argument stands for their main input.
        """
        inputs = self._named(input_ids, inputs)
        for name, value in inputs.items():
            if name in (*_TOKENIZED, self.main_input_name) and not isinstance(value, Tensor | None):
                raise TypeError(
                    f"{name} is a {type(value).__name__}; expected a tensor: call the tokenizer or "
                    'processor with padding=True, return_tensors="pt"'
                )
        return self._passes(inputs, self._new_run(branch_layers))

    def _named(self, first: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        named = {name: value for name, value in inputs.items() if name not in _TARGETS}
        return named if first is None else {self.main_input_name: first} | named

    def _depth(self) -> int:
        if self._stack is None:
            raise ValueError(
                f"{type(self).__name__} has only forward: its passes cannot be kept apart, as its "
                "layers share weights, or form several stages or encoders"
            )
        return len(self._stack.blocks)

    def _new_run(self, branch_layers: int, **options: Any) -> branching.Run:
        depth = self._depth()
        blocks = range(depth - checked_branch_layers(branch_layers, depth), depth)
        return branching.Run(self._k, blocks, **options)

    @torch.no_grad()
    def _passes(self, inputs: dict[str, Any], run: branching.Run) -> dict[str, Tensor]:
        self._refuse_prompts()
        inputs = branching.copies(
            inputs, branching.rows_of((inputs.get(self.main_input_name),), inputs), run.k
        )
        with evaluating(self), branching.running(run):
            outputs = self(**inputs | {"return_dict": True})
        return {
            name: value.unflatten(0, (run.k, -1)).transpose(0, 1)
            for name, value in outputs.items()
            if isinstance(value, Tensor) and value.dim()
        }

    def _attentions(self) -> list[Any]:
        return [self.get_submodule(path) for path in self._attention_paths]


def replaced(outputs: Any, index: int, change: Callable[[Tensor], Tensor]) -> Any:
    """`outputs` is a tuple or a ModelOutput."""
    if isinstance(outputs, tuple):
        return (*outputs[:index], change(outputs[index]), *outputs[index + 1 :])
    outputs[list(outputs.keys())[index]] = change(outputs[index])
    return outputs


def is_ours(name: str) -> bool:
    ours = {"averaging", "calibrator", "review", "moments", "deviation"}
    return not ours.isdisjoint(name.split("."))
