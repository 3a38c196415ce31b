"""Before its first use on a card, a GPU backend is compared with the reference on a small case.

That runs in a child process. So it draws none of the caller's random numbers, is blind to the
caller's autocast and tracing, and a faulty kernel cannot spoil the caller's CUDA context.
"""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from bayes_kernels._runtime import cards
from bayes_kernels._runtime.triton import is_interpreted

_PACKAGE = Path(__file__).resolve().parents[1]
_MOST_SECONDS = 600
_found: dict[tuple[str, str], str | None] = {}
_proving = threading.Lock()
_waivers: list[None] = []


@contextlib.contextmanager
def waived() -> Iterator[None]:
    """For the commands that compare the kernels themselves."""
    _waivers.append(None)
    try:
        yield
    finally:
        _waivers.pop()


def failure(op: str, backend: str) -> str | None:
    """The cause and the cure, if the backend is wrong on one of this machine's kinds of card."""
    if _waivers or is_interpreted() or not torch.cuda.is_available():
        return None
    if (op, backend) not in _found:
        if torch.cuda.is_current_stream_capturing():
            return next(filter(None, (_known(op, backend, x) for x in _kinds_of_card())), None)
        with _proving:
            causes = (_proved(op, backend, index) for index in _kinds_of_card())
            _found[op, backend] = next(filter(None, causes), None)
    return _found[op, backend]


def remember(op: str, backend: str, index: int, cause: str | None) -> None:
    """Without a writable cache, each process proves the op anew."""
    with contextlib.suppress(OSError):
        entry = {"code": _code(), "failure": cause}
        cards.update(cards.path(index), "proofs", {f"{op} {backend}": entry})


def _kinds_of_card() -> list[int]:
    """The index of one card of each kind: the current one, where it is of that kind."""
    indices = [*range(torch.cuda.device_count()), torch.cuda.current_device()]
    return list({cards.path(index): index for index in indices}.values())


@functools.cache
def _code() -> str:
    """A proof holds for these kernels and this torch."""
    digest = hashlib.sha256(torch.__version__.encode())
    for file in sorted(_PACKAGE.glob("_[or]*/**/*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _entry(op: str, backend: str, index: int) -> dict[str, str | None] | None:
    entry = cards.read(cards.path(index))["proofs"].get(f"{op} {backend}")
    return entry if isinstance(entry, dict) and entry.get("code") == _code() else None


def _known(op: str, backend: str, index: int) -> str | None:
    cause = (_entry(op, backend, index) or {}).get("failure")
    return cause and _with_cure(op, index, cause)


def _with_cure(op: str, index: int, cause: str) -> str:
    return (
        f"{op} did not pass its first check on {torch.cuda.get_device_name(index)}: {cause}. "
        "`python -m bayes_kernels check --device cuda` tries again, and shows more."
    )


def _proved(op: str, backend: str, index: int) -> str | None:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # One rank proves it, and the others read that.
            cards.path(index).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(cards.path(index).with_suffix(".proving")))
        if _entry(op, backend, index):
            return _known(op, backend, index)
        print(f"bayes_kernels: checking {op} on this card, once", file=sys.stderr, flush=True)
        cause, conclusive = _run_child(op, backend, index)
        if conclusive:
            remember(op, backend, index, cause)
    return cause and _with_cure(op, index, cause)


def _run_child(op: str, backend: str, index: int) -> tuple[str | None, bool]:
    """A child that gives no verdict, say for want of memory, proves nothing about the kernel."""
    command = [sys.executable, "-m", "bayes_kernels._tools.prove", op, backend, f"cuda:{index}"]
    path = os.pathsep.join([str(_PACKAGE.parent), *filter(None, sys.path)])
    variables = {"PYTHONPATH": path, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_MOST_SECONDS,
            stdin=subprocess.DEVNULL, env=os.environ | variables,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"the check could not run ({error})", False
    if child.returncode:
        last = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        return f"the check could not run ({last})", False
    return json.loads(child.stdout.splitlines()[-1]), True
