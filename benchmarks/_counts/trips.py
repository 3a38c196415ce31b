"""How often programs run each source line, from Triton's interpreter."""

import collections
import contextlib
import dataclasses
import linecache
import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from benchmarks._counts.sass import Place, place_name

Lines = dict[Place, int]
_GOLDEN = (math.sqrt(5) - 1) / 2
# Later launches branch on what these write, so all their programs run.
_IN_FULL = ("prepare_tables",)


def sampled(programs: int, most: int) -> list[int]:
    """Spread so that no period in the programs' work lines up with them."""
    if programs <= most:
        return list(range(programs))
    return [int((0.5 + i * _GOLDEN) % 1 * programs) for i in range(most)]


@contextlib.contextmanager
def traced(most: int) -> Iterator[list[list[Lines]]]:
    """Yields a list that receives, for each launch, the lines of up to `most` of its programs."""
    launches: list[list[Lines]] = []
    builder, execute = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    patch_language, patched = interpreter._patch_lang, set[str]()

    def launch(executor: Any, *args: Any, **options: Any) -> None:
        count, kernel = math.prod(executor.grid), executor.fn
        chosen = sampled(count, count if kernel.__name__ in _IN_FULL else most)
        launches.append([])
        patched.clear()

        def run_chosen(**arguments: Any) -> None:
            builder.set_grid_dim(*grid)
            for program in chosen:
                builder.set_grid_idx(*map(int, np.unravel_index(program, grid, order="F")))
                launches[-1].append(_lines_of(kernel, arguments))

        def start_once(*_: int) -> None:
            """The executor has bound the arguments by now, and calls its function next."""
            del builder.set_grid_idx
            executor.fn = run_chosen

        grid, executor.grid = (*executor.grid, 1, 1)[:3], (1,)
        builder.set_grid_idx = start_once
        execute(executor, *args, **options)

    def patch_once(
        function: Any,
    ) -> Any:  # Patching at each call is most of the interpreter's time.
        if function.__globals__["__name__"] not in patched:
            patched.add(function.__globals__["__name__"])
            return patch_language(function)
        return None

    def bf16(_: Any, value: float) -> Any:
        bits = torch.tensor([value]).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.InterpreterBuilder, "get_bf16", bf16, create=True),
        mock.patch.object(builder, "options", unchecked),
        # Programs that are left out write nothing, and what is unwritten must not steer the others.
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
        np.errstate(all="ignore"),
    ):
        yield launches


class _Unrolled(NamedTuple):
    """A loop that the compiler writes out. Its turns are other instructions, so one counts."""

    line: int
    indent: int
    repeats: bool


def _lines_of(kernel: Any, arguments: dict[str, Any]) -> Lines:
    counts: collections.Counter[tuple[Place, int]] = collections.Counter()
    callers: list[FrameType] = []
    unrolled: dict[FrameType, _Unrolled] = {}

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        names = frame.f_globals
        if "tl" not in names or names["__name__"].startswith("triton."):
            return None
        callers.append(frame)
        return on_line

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            callers.pop()
        elif event == "line":
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            indent, loop = len(text) - len(text.lstrip()), unrolled.get(frame)
            if loop is None or (indent <= loop.indent and frame.f_lineno != loop.line):
                unrolled.pop(frame, None)
                if "tl.static_range" in text:
                    unrolled[frame] = _Unrolled(frame.f_lineno, indent, False)
            elif frame.f_lineno == loop.line:
                unrolled[frame] = loop._replace(repeats=True)
            if not any(unrolled[x].repeats for x in callers if x in unrolled):
                place = tuple(place_name(x.f_code.co_filename, x.f_lineno) or "" for x in callers)
                counts[place, frame.f_lasti] += 1
        return on_line

    sys.settrace(on_call)
    try:
        kernel(**arguments)
    finally:
        sys.settrace(None)
    lines: Lines = {}
    for (place, _), count in counts.items():  # Python comes back to a statement of several lines
        lines[place] = max(lines.get(place, 0), count)
    return lines
