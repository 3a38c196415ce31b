"""The tiles of each Triton kernel: the defaults, what `tune` tries, and what it has stored."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from bayes_kernels._runtime import cards, triton


class Tiles(NamedTuple):
    width: int  # see DEFAULTS
    warps: int = 4
    stages: int = 1
    registers: int = 0  # a cap for each thread, or 0 for none
    lookup: str = "shuffle"  # how attention reads its bias: "shuffle", "gather" or "load"

    def options(self) -> dict[str, Any]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True} | cap


ANY = 2**30
# For each kernel, the tiles that serve up to a size. All fit in 99 KB of shared memory.
DEFAULTS: dict[str, dict[int, Tiles]] = {
    # By head size. The width is that of a tile of the far field.
    "attention_forward": {64: Tiles(128, 4, 2), 128: Tiles(64, 4, 2), 256: Tiles(32)},
    "query_gradients": {64: Tiles(128, 4, 2), 128: Tiles(64, 4, 2), 256: Tiles(32)},
    "key_gradients": {64: Tiles(64, 4, 3), 128: Tiles(32, 4, 2), 256: Tiles(16)},
    "attention_forward fp32": {64: Tiles(32, 4, 2), 256: Tiles(16)},
    "query_gradients fp32": {64: Tiles(32, 4, 2), 256: Tiles(16)},
    "key_gradients fp32": {64: Tiles(16, 4, 2), 256: Tiles(16)},
    # The width is the number of slots, or of ranks, in a tile.
    "bias_parts": {64: Tiles(16, 1, 3), 256: Tiles(16, 2)},
    "relaxed_parts": {128: Tiles(64), 256: Tiles(32)},
    "bias_parts fp32": {256: Tiles(16, 2)},
    "relaxed_parts fp32": {64: Tiles(32), 256: Tiles(16)},
    # By columns. One program holds them all, so there is no width.
    "assignment": {128: Tiles(0, 1), 1024: Tiles(0, 4), 4096: Tiles(0, 16), ANY: Tiles(0, 32)},
    # By the elements of a tile: 16 for each thread, while a thread may have 128 registers.
    "sinkhorn": {512 * w: Tiles(0, w) for w in (1, 2, 4, 8)} | {ANY: Tiles(0, 16)},
    "sinkhorn_plans": {512 * w: Tiles(0, w) for w in (1, 2, 4, 8)} | {ANY: Tiles(0, 16)},
    # By the length of a row. The width is the number of elements in a tile.
    "linear_rows": {2048: Tiles(2048), ANY: Tiles(4096, 8)},
    "linear_rows_backward": {
        1024: Tiles(1024, 4, 3),
        4096: Tiles(4096, 8, 2),
        ANY: Tiles(8192, 16),
    },
    # The width is the number of tokens in a tile.
    "token_peaks": {ANY: Tiles(32)},
    "whitened_squares": {ANY: Tiles(128, 8, 2)},
}

# Where products take both operands from registers, these leave them room.
NARROWER: dict[str, dict[int, Tiles]] = {
    "query_gradients": {64: Tiles(64, 4, 3), 128: Tiles(32, 4, 2)},
}

_SWEEP: dict[str, tuple[Any, ...]] = {
    "width": (32, 64, 128),
    "warps": (4, 8),
    "stages": (2, 3, 4),
    "registers": (0, 168, 128),
    "lookup": ("shuffle", "gather", "load"),
}
# What `tune` tries, one field at a time. fp32 shares them.
CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "attention_forward": _SWEEP,
    "query_gradients": _SWEEP,
    "key_gradients": _SWEEP,
    "bias_parts": {"width": (16, 32), "warps": (1, 2, 4), "stages": (1, 2, 3)},
    "relaxed_parts": {"warps": (4, 8), "stages": (1, 2, 3), "lookup": _SWEEP["lookup"]},
    "assignment": {"warps": (1, 2, 4, 8, 16)},
    "sinkhorn": {"warps": (2, 4, 8, 16)},
    "sinkhorn_plans": {"warps": (2, 4, 8, 16)},
    "linear_rows": {"width": (1024, 2048, 4096), "warps": (2, 4, 8)},
    "linear_rows_backward": {"width": (1024, 2048, 4096), "warps": (4, 8, 16), "stages": (1, 3)},
    "token_peaks": {"width": (32, 64, 128), "warps": (2, 4, 8)},
    "whitened_squares": {"width": (64, 128), "warps": (4, 8), "stages": (2, 3, 4)},
}


class Key(NamedTuple):
    kernel: str
    size: int  # a power of two

    def __str__(self) -> str:
        return f"{self.kernel}, size {self.size}"

    def default(self, narrow: bool = False) -> Tiles:
        rows = (*NARROWER.get(self.kernel, {}).items(),) * narrow + (
            *DEFAULTS[self.kernel].items(),
        )
        return next(tiles for most, tiles in rows if self.size <= most)

    def choices(self) -> dict[str, tuple[Any, ...]]:
        return CHOICES[self.kernel.removesuffix(" fp32")]

    def candidates(self) -> Iterator[Tiles]:
        for default in {self.default(False), self.default(True)}:
            values = {name: {*own, getattr(default, name)} for name, own in self.choices().items()}
            for chosen in itertools.product(*values.values()):
                yield default._replace(**dict(zip(values, chosen, strict=True)))


class Trial(NamedTuple):
    forced: dict[Key, Tiles]
    used: dict[Key, Tiles]  # receives each launch's


_trials: list[Trial] = []


@contextlib.contextmanager
def trial(forced: dict[Key, Tiles]) -> Iterator[Trial]:
    """Launches in the whole process take these tiles, or else the defaults."""
    _trials.append(Trial(forced, {}))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()


def launch(key: Key, x: Tensor, run: Callable[[Tiles], Any]) -> Any:
    """`run(tiles)` for the card that holds x. It times nothing."""
    default = key.default(triton.holds_operands(x))
    if _trials:
        forced, used = _trials[-1]
        used[key] = forced.get(key, default)
        return run(used[key])
    if x.is_cuda and (tuned := stored(key, x.device.index)):
        from triton.runtime.errors import OutOfResources

        # A mask or dropout may need more shared memory than the case that was tuned.
        with contextlib.suppress(OutOfResources):
            return run(tuned)
    return run(default)


@functools.cache
def stored(key: Key, index: int) -> Tiles | None:
    """Only a candidate counts, so that an old or edited file cannot break a kernel."""
    entry = cards.read(cards.path(index))["tiles"].get(str(key))
    return next((x for x in key.candidates() if x._asdict() == entry), None)
