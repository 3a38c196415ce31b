"""Suites and checks from the packages that build on this one, which it must not import."""

import contextlib
import os
from collections.abc import Iterator
from importlib import metadata


def find(kind: str) -> dict[str, metadata.EntryPoint]:
    """The entry points of "suites" or "checks", by name."""
    return {entry.name: entry for entry in metadata.entry_points(group=f"bayes_kernels.{kind}")}


@contextlib.contextmanager
def using(backend: str) -> Iterator[None]:
    """Names the backend of every op that has one of that name, as inside a whole layer."""
    before = os.environ.get("BAYES_KERNELS_BACKEND")
    os.environ["BAYES_KERNELS_BACKEND"] = backend
    try:
        yield
    finally:
        if before is None:
            del os.environ["BAYES_KERNELS_BACKEND"]
        else:
            os.environ["BAYES_KERNELS_BACKEND"] = before
