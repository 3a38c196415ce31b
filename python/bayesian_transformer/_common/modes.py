"""Runs a model in `eval()` for a while."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_LOCK = threading.Lock()
_USERS: Counter[nn.Module] = Counter()
_MODES: dict[nn.Module, bool] = {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Each submodule has its own mode back once the last thread that is using it has finished."""
    modules = list(model.modules())
    with _LOCK:
        _USERS.update(modules)
        for module in modules:
            _MODES.setdefault(module, module.training)
        if any(module.training for module in modules):
            model.eval()
    try:
        yield
    finally:
        with _LOCK:
            _USERS.subtract(modules)
            for module in modules:
                if not _USERS[module]:
                    del _USERS[module]
                    module.training = _MODES.pop(module)
