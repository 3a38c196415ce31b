"""Reads a compiled kernel: its blocks, their loops, and the source line of each instruction."""

import functools
import re
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import triton

# A source line with the calls that led to it, outermost first, as "folder/file.py:line".
Place = tuple[str, ...]


class Block(NamedTuple):
    instructions: list[str]
    places: list[Place]


class Loop(NamedTuple):
    blocks: frozenset[int]
    latch: int  # the block that jumps back


class Code(NamedTuple):
    blocks: dict[int, Block]  # those that converged warps can reach
    before: dict[int, list[int]]  # the blocks that lead to each
    loops: list[Loop]  # the smallest first

    def spills_in_inner_loops(self) -> bool:
        """Whether a loop that holds no other loop touches the stack."""
        inner = [x.blocks for x in self.loops if not any(y.blocks < x.blocks for y in self.loops)]
        texts = (text for loop in inner for at in loop for text in self.blocks[at].instructions)
        return any(re.search(r"\b(LDL|STL)\b", text) for text in texts)

    def runs(self, lines: Mapping[Place, int]) -> dict[int, int]:
        """How often a program runs each block, if it runs the source's lines so often.

        A block runs as often as most of its lines, and no more often than its loop turns: the
        compiler moves a loop's invariants and the start of its pipeline in front of it.
        """
        usual = {
            at: statistics.median_high([lines.get(place, 0) for place in block.places] or [0])
            for at, block in self.blocks.items()
        }
        turns = {at: usual[x.latch] for x in reversed(self.loops) for at in x.blocks}
        runs = {at: min(count, turns.get(at, 1)) for at, count in usual.items()}
        for at in reversed(self.blocks):  # whatever its lines say, the only way to a block ran
            ways = [other for other in self.before[at] if other < at]
            if runs[at] and len(ways) == 1 and not runs[ways[0]]:
                runs[ways[0]] = turns.get(ways[0], 1)
        return runs

    def executed(self, lines: Mapping[Place, int]) -> int:
        return sum(len(self.blocks[at].instructions) * n for at, n in self.runs(lines).items())


def place_name(file: str, line: int) -> str | None:
    """None for Triton's own library, whose lines the interpreter does not run."""
    parts = Path(file).parts
    return None if parts[-3:-1] == ("triton", "language") else f"{'/'.join(parts[-2:])}:{line}"


@functools.cache
def dump(cubin: bytes, tool: str, *options: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def read(cubin: bytes) -> Code:
    blocks, labels = _blocks(dump(cubin, "nvdisasm", "-gi", "-c"))
    after = {at: _successors(at, block, labels, len(blocks)) for at, block in enumerate(blocks)}
    reached, latches = _search(after)
    before = {at: [other for other in reached if at in after[other]] for at in reached}
    loops = []
    for head, ends in latches.items():
        body, pending = {head}, list(ends)
        while pending:
            if (at := pending.pop()) not in body:
                body.add(at)
                pending += before[at]
        loops.append(Loop(frozenset(body), max(ends)))
    loops.sort(key=lambda loop: len(loop.blocks))
    return Code({at: blocks[at] for at in sorted(reached)}, before, loops)


def _blocks(text: str) -> tuple[list[Block], dict[str, int]]:
    blocks, labels, fresh = [Block([], [])], {}, True
    place: list[str] = []
    for line in text.splitlines():
        if source := re.match(r'\s*//## File "(.*?)", line (\d+)', line):
            name = place_name(source[1], int(source[2]))
            place, fresh = [*[name or ""] * bool(name), *([] if fresh else place)], False
        elif label := re.match(r"([.$]\S+):", line):
            blocks += [Block([], [])] * bool(blocks[-1].instructions)
            labels[label[1]] = len(blocks) - 1
        elif found := re.match(r"\s*/\*\w{4,}\*/\s*(.*?)\s*;", line):
            fresh = True
            blocks[-1].instructions.append(found[1])
            # Line 0 is of code merged from several. The interpreter does without our shuffles.
            if not (found[1].startswith("SHFL.IDX") or any(x.endswith(":0") for x in place)):
                blocks[-1].places.append(tuple(place))
            if re.search(r"\b(BRA(?!\.DIV)|EXIT|RET)\b", found[1]):
                blocks.append(Block([], []))
    return blocks, labels


def _successors(at: int, block: Block, labels: dict[str, int], count: int) -> list[int]:
    last = block.instructions[-1] if block.instructions else ""
    jump = re.search(r"\bBRA(?!\.DIV)\b.*`\((.*)\)", last)
    final = re.match(r"(BRA\S* `|EXIT|RET)", last)  # with no predicate
    return ([labels[jump[1]]] if jump else []) + ([] if final or at + 1 == count else [at + 1])


def _search(after: dict[int, list[int]]) -> tuple[set[int], dict[int, list[int]]]:
    """The blocks in reach, and for each loop's head the blocks that jump back to it."""
    reached, path = {0}, {0: iter(after[0])}
    latches: dict[int, list[int]] = {}
    while path:
        at = next(reversed(path))
        if (following := next(path[at], None)) is None:
            del path[at]
        elif following in path:
            latches.setdefault(following, []).append(at)
        elif following not in reached:
            reached.add(following)
            path[following] = iter(after[following])
    return reached, latches
