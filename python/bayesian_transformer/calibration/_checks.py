"""Turns tensors, arrays and lists into checked CPU tensors."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesian_transformer._common import validate


def require(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{name} is needed: pip install 'bayes-kernels[calibration]'") from error


def tensor(name: str, value: Any, dtype: torch.dtype | None = None) -> Tensor:
    try:
        if hasattr(value, "__array__") and not isinstance(value, Tensor):
            # torch would index a Series by its labels, and refuses negative strides.
            value = np.array(value, order="C")
        return torch.as_tensor(value, dtype=dtype).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        got = f"{type(value).__name__}: {error}"
        raise TypeError(f"{name} must be a tensor, array or list of numbers, got {got}") from error


def doubles(name: str, value: Any) -> Tensor:
    """As float64 on the CPU. It moves before the cast, since MPS has no float64."""
    return tensor(name, value.cpu() if isinstance(value, Tensor) else value, torch.float64)


def fraction(name: str, value: float) -> float:
    if not 0 < validate.number(name, value, 0, 1) < 1:
        raise ValueError(f"{name} is {value}; expected a number strictly between 0 and 1")
    return float(value)


def probs_and_labels(probs: Any, labels: Any) -> tuple[Tensor, Tensor]:
    probs = _rows("probs", probs)
    outside = probs[~((probs >= 0) & (probs <= 1))]
    if len(outside):
        raise ValueError(f"probs must lie in [0, 1] (not be logits), got {outside[0].item()}")
    return probs, class_labels(labels, *probs.shape)


def logits_and_labels(logits: Any, labels: Any) -> tuple[Tensor, Tensor]:
    logits = _rows("logits", logits)
    check_finite("logits", logits)
    check_classes("logits", logits)
    return logits.double(), class_labels(labels, *logits.shape)


def check_classes(name: str, rows: Tensor) -> None:
    if rows.shape[1] < 2:
        raise ValueError(f"{name} must have 2 or more classes, got shape {tuple(rows.shape)}")


def uncertainty_and_errors(uncertainty: Any, errors: Any) -> tuple[Tensor, Tensor]:
    uncertainty = doubles("uncertainty", uncertainty)
    errors, shape = tensor("errors", errors).cpu(), tuple(uncertainty.shape)
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"uncertainty must have shape (N,) with N >= 1, got {shape}")
    check_finite("uncertainty", uncertainty)
    if errors.shape != shape:
        raise ValueError(f"errors must have shape {shape}, got {tuple(errors.shape)}")
    # Integers are refused because two-class labels, passed by mistake, would look valid.
    if errors.dtype != torch.bool:
        raise TypeError(f"errors must be booleans (predicted != labels), got {errors.dtype}")
    return uncertainty, errors


def _rows(name: str, value: Any) -> Tensor:
    rows = tensor(name, value).cpu()
    if rows.ndim != 2 or rows.numel() == 0:
        raise ValueError(f"{name} must have shape (N, C) with N, C >= 1, got {tuple(rows.shape)}")
    if not rows.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {rows.dtype}")
    return rows


def check_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite, got {values[~values.isfinite()][0].item()}")


def class_labels(value: Any, n_rows: int, n_classes: int) -> Tensor:
    labels = tensor("labels", value).cpu()
    if labels.shape != (n_rows,):
        raise ValueError(f"labels must have shape ({n_rows},), got {tuple(labels.shape)}")
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= n_classes)]
    if len(outside):
        raise ValueError(f"labels must lie in [0, {n_classes - 1}], got {outside[0].item()}")
    return labels
