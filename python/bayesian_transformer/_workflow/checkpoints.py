"""A run's weights, optimiser and schedule after an epoch."""

from pathlib import Path
from typing import Any

import torch

from bayes_kernels._private import atomic_path
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._layers.averaging import BIAS_UNIT, LOGIT_UNIT

_FORMAT_VERSION = 2  # 1 had layers of version 1
_UNITS = {"permutations": LOGIT_UNIT, "position_bias": BIAS_UNIT}


def save(path: Path, parts: dict[str, Any], history: list[dict[str, float]]) -> None:
    states = {name: part.state_dict() for name, part in parts.items()}
    try:
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            torch.save({"format_version": _FORMAT_VERSION, "history": history, **states}, file)
    except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in its own error
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise DataError(f"cannot write {path}: {getattr(cause, 'strerror', cause)}") from error


def restore(path: Path, parts: dict[str, Any]) -> list[dict[str, float]]:
    """Loads the "network", "optimizer" and "schedule", and returns the epochs' records."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format_version"] > _FORMAT_VERSION:
            raise ValueError(f"its format version, {saved['format_version']}, is too new")
        if saved["format_version"] == 1:
            _upgrade(saved, parts["network"], parts["optimizer"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    except Exception as error:  # torch.load raises many kinds
        raise DataError(f"cannot resume from {path} ({error}); delete it to train anew") from error
    return saved["history"]


def _upgrade(saved: dict[str, Any], network: Any, optimizer: torch.optim.Optimizer) -> None:
    """The token heads join the optimiser, and its rates and moments take the layers' units."""
    added = {p for name, p in network.named_parameters() if ".token_head." in name}
    state = saved["optimizer"]["state"]
    pairs = zip(saved["optimizer"]["param_groups"], optimizer.param_groups, strict=True)
    for at, (stored, own) in enumerate(pairs):
        old = iter(stored["params"])
        stored["params"] = [id(p) if p in added else next(old) for p in own["params"]]
        unit = _UNITS.get(stored.get("name"), 1)
        for key in ("lr", "initial_lr"):
            stored[key] /= unit
        stored["eps"] /= unit
        for key in ("base_lrs", "_last_lr"):
            saved["schedule"][key][at] /= unit
        for moments in (state[key] for key in stored["params"] if key in state and unit != 1):
            for key, power in (("exp_avg", 1), ("exp_avg_sq", 2)):
                moments[key] = moments[key].flatten() / unit**power
