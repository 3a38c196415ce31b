"""Finds the parts of a stock model by what they do, so that no family is listed."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

# What a module may hand to the attention interface, and permuted attention would lose.
_UNSUPPORTED = {
    "softcap": "caps its scores",
    "s_aux": "has attention sinks",
    "position_bias": "adds a position bias of its own",
}


class Stack(NamedTuple):
    """Blocks that run once each, in order, with one converted attention in each."""

    encoder: str  # the path of the innermost model that holds them
    blocks: list[str]


def every_attention(model: nn.Module) -> dict[str, Any]:
    """By path, the modules that call transformers' attention interface."""
    modules = model.named_modules()
    return {path: x for path, x in modules if "ALL_ATTENTION_FUNCTIONS" in _code(x).co_names}


def self_attentions(model: nn.Module) -> dict[str, Any]:
    """Those of them that are bidirectional self-attention."""
    name = type(model).__name__
    if not (every := every_attention(model)):
        raise ValueError(f"{name} has no attention that goes through transformers' interface")
    found = {path: x for path, x in every.items() if not _decodes(path, x)}
    if not found:
        raise ValueError(f"{name} is a decoder: all its attention is causal or cross-attention")
    for module in found.values():
        for keyword in _UNSUPPORTED.keys() & set(_strings(_code(module).co_consts)):
            raise ValueError(
                f"{type(module).__name__} {_UNSUPPORTED[keyword]}, which permuted attention cannot"
            )
    return found


def heads_and_width(attention: Any) -> tuple[int, int]:
    """How many heads it has, and their size together."""
    config = attention.config
    heads = _first(attention, "num_attention_heads", "num_heads", "n_heads")
    heads = heads or config.num_attention_heads
    size = _first(attention, "head_dim", "attention_head_size") or config.hidden_size // heads
    return heads, heads * size


def stack_of(model: nn.Module, attentions: list[str]) -> Stack | None:
    """None for stages of different sizes, several encoders, or layers that share their weights."""
    blocks = [_block(model, path) for path in attentions]
    lists = {block.rpartition(".")[0] for block in blocks}
    if len(lists) > 1 or "" in blocks or len(set(blocks)) < len(blocks):
        return None
    encoder = next(
        path for path in _ancestors(blocks[0]) if isinstance(_at(model, path), PreTrainedModel)
    )
    depth = getattr(_at(model, encoder).config, "num_hidden_layers", None)
    return Stack(encoder, blocks) if depth == len(blocks) else None


def head_of(model: nn.Module) -> str:
    """The path of the linear map that gives a classifier's logits."""
    paths = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and path.startswith(("classif", "score"))
    ]
    return paths[-1] if paths else ""


def _at(model: nn.Module, path: str) -> Any:
    return model.get_submodule(path)


def _ancestors(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition(".")[0])


def _block(model: nn.Module, path: str) -> str:
    for child, parent in zip((path, *_ancestors(path)), _ancestors(path), strict=False):
        if isinstance(_at(model, parent), nn.ModuleList):
            return child
    return ""


def _code(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward).__code__


def _decodes(path: str, module: nn.Module) -> bool:
    flags = ("is_causal", "is_decoder", "is_cross_attention")
    named = f"{path} {type(module).__name__}".lower()
    return "cross" in named or "decoder" in named or any(getattr(module, x, False) for x in flags)


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    """A call's keywords are among them."""
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant


def _first(module: nn.Module, *names: str) -> int | None:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)
