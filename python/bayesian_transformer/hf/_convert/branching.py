"""Keeps the passes apart through a stock model's last blocks, with hooks on its modules.

The head sees k copies of the batch, one after the other, and so does all that it is given beside
the encoder's output. The encoder takes the first copy alone, until the first branched block.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._layers.moments import pass_moments, token_mean
from bayesian_transformer.hf._convert.anatomy import Stack

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_MAIN_INPUTS = (
    *("input_ids", "pixel_values", "input_values", "input_features"),
    *("inputs_embeds", "hidden_states"),
)


class _Thread(threading.local):
    run: "Run | None" = None  # not a keyword of `forward`, which some models do not hand down


_THREAD = _Thread()


class _Attended(Exception):
    """Ends a block's call once its attention is known."""


@dataclasses.dataclass
class Run:
    k: int
    blocks: range  # those that are branched
    # The last block, if it alone is branched, then goes on from its attention with one token.
    first_token: bool = False
    # Turns the other tokens to NaN after the last block, to see whether the head reads them.
    poison: bool = False
    scored: bool = False  # whether `scores` is filled
    fitting: bool = False  # whether the batch joins the running moments
    scores: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    batch: int = 0  # the rows of one copy, in the encoder
    tokens: int = 0  # of a sample, where they were poisoned
    replay: Tensor | None = None  # the first token's attention in each pass

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, masks: Masks) -> Any:
        if module.block_index not in self.blocks:
            return module.averaging(query, key, value, masks)
        if self.first_token:
            passes = module.averaging(query, key, value, masks, reduce="none")
        else:
            passes = module.averaging(query, key, value, masks._replace(branched=True))
            passes = passes.unflatten(0, (self.k, -1))
        if self.scored and module.block_index == self.blocks[-1]:
            variance = pass_moments(passes.transpose(0, 1))[1].mean((1, 3)).unsqueeze(2)
            real = None if masks.real is None else masks.real[: self.batch]
            self.scores["layer_uncertainty"] = token_mean(variance, real)[:, 0]
        if self.first_token:
            self.replay = passes[:, :, :, :1].flatten(0, 1)
            raise _Attended
        return passes.flatten(0, 1)


def current() -> Run | None:
    return _THREAD.run


@contextlib.contextmanager
def running(run: Run) -> Iterator[None]:
    _THREAD.run = run
    try:
        yield
    finally:
        _THREAD.run = None


def add_hooks(model: nn.Module, stack: Stack) -> None:
    encoder = model.get_submodule(stack.encoder)
    if _before_encoder in encoder._forward_pre_hooks.values():
        return  # A head that makes its encoder through an Auto class gets a converted one.
    encoder.register_forward_pre_hook(_before_encoder, with_kwargs=True)
    encoder.register_forward_hook(_after_encoder)
    for index, path in enumerate(stack.blocks):
        block = model.get_submodule(path)
        block.register_forward_pre_hook(functools.partial(_before_block, index), with_kwargs=True)
    block.register_forward_hook(_after_last_block)


def copies(tree: Any, rows: int, k: int, axes: int = 2) -> Any:
    """Repeats each tensor that has so many rows. Those with fewer `axes` hold no batch."""

    def repeat(x: Tensor) -> Tensor:
        return torch.cat([x] * k) if x.dim() >= axes and len(x) == rows else x

    return tree_map_only(Tensor, repeat, tree)


def rows_of(args: tuple[Any, ...], options: dict[str, Any]) -> int:
    """Those of a call's main input. Other tensors, such as rotary tables, may have any number."""
    for x in (*args[:1], *map(options.get, _MAIN_INPUTS)):
        if isinstance(x, Tensor):
            return len(x)
    raise TypeError(f"no input is a tensor among {', '.join(_MAIN_INPUTS)}; expected one")


def _before_encoder(_: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> _Call | None:
    if (run := current()) is None:
        return None
    rows = rows_of(args, options)
    run.batch = batch = rows // run.k

    def first_copy(x: Tensor) -> Tensor:
        return x[:batch] if x.dim() >= 2 and len(x) == rows else x

    return tree_map_only(Tensor, first_copy, (args, options))


def _after_encoder(_: nn.Module, __: Any, outputs: Any) -> Any:
    return None if (run := current()) is None else copies(outputs, run.batch, run.k)


def _before_block(
    index: int, block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]
) -> _Call | None:
    if (run := current()) is None or index not in run.blocks:
        return None
    if run.first_token:
        with contextlib.suppress(_Attended):
            block.forward(*args, **options)
        if args:
            args = (args[0][:, :1], *args[1:])
        else:
            options = options | {"hidden_states": options["hidden_states"][:, :1]}
    return copies((args, options), run.batch, run.k, axes=3)


def _after_last_block(_: nn.Module, __: Any, outputs: Any) -> None:
    if (run := current()) is None:
        return
    run.replay = None
    if run.poison:
        tokens = outputs if isinstance(outputs, Tensor) else outputs[0]
        tokens[:, 1:], run.tokens = torch.nan, tokens.shape[1]
