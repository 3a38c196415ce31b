"""What the cache knows of a card under one Triton version: tuned tiles, and which ops work."""

import functools
import importlib
import json
import re
from pathlib import Path
from typing import Any

import filelock
import torch

from bayes_kernels._runtime.build import cache_folder
from bayes_kernels._runtime.files import write_json

FORMAT_VERSION = 1
Record = dict[str, Any]


@functools.cache
def path(index: int) -> Path:
    name = re.sub(r"\W+", "-", torch.cuda.get_device_name(index))
    version = importlib.import_module("triton").__version__
    return cache_folder() / "cards" / f"{name}-triton-{version}.json"


def read(file: Path) -> Record:
    """A file that is missing, damaged or of another format is a card that has not been seen."""
    try:
        record = json.loads(file.read_text(encoding="utf-8"))
        if record["format_version"] == FORMAT_VERSION:
            return {part: dict(record[part]) for part in ("tiles", "proofs")}
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return {"tiles": {}, "proofs": {}}


def update(file: Path, part: str, entries: Record) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.with_suffix(".lock")):
        record = read(file)
        record[part] |= entries
        write_json(file, {"format_version": FORMAT_VERSION} | record)
