"""Refuses bad arguments before any backend sees them."""

import torch

from bayes_kernels._ops.orders.problem import Problem
from bayes_kernels._runtime import limits
from bayes_kernels._runtime.checks import (
    FLOATS,
    bad_shape,
    check_count,
    check_devices,
    check_dtype,
    check_key,
)


def checked(p: Problem) -> Problem:
    check_devices(p)
    check_count("k", p.k, lowest=1)
    if not 0 <= p.n <= limits.SIDE:
        raise ValueError(f"n is {p.n}; expected 0 to 2**30")
    if not p.spread >= 0:
        raise ValueError(f"spread is {p.spread}; expected 0 or more")
    if p.mask is not None:
        check_dtype("mask", p.mask, (torch.bool,))
        if p.mask.dim() != 2 or p.mask.shape[1] != p.n:
            raise bad_shape("mask", p.mask, f"(B, {p.n})")
    _check_source(p)
    if p.logits is None:
        return p
    if p.kind != "fixed":
        raise ValueError(f"kind is {p.kind!r}; expected 'fixed', since there are logits")
    check_dtype("logits", p.logits, FLOATS)
    shape = p.logits.shape
    if (
        len(shape) != 3
        or shape[0] != p.k
        or shape[1] != shape[2]
        or not 0 < shape[1] <= limits.SIDE
    ):
        raise bad_shape("logits", p.logits, f"({p.k}, N, N) with N from 1 to 2**30")
    return p


def _check_source(p: Problem) -> None:
    shape = p.source.shape
    if p.kind == "fresh":
        check_key("key", p.source, needed=True)
    elif p.kind == "fixed":
        check_dtype("the saved key", p.source, FLOATS)
        if shape != (4,):
            raise bad_shape("the saved key", p.source, (4,))
    elif p.kind == "slots":
        check_dtype("slots", p.source, (torch.int64,))
        if len(shape) != 2 or shape[0] != p.k or not 0 < shape[1] <= limits.SIDE:
            raise bad_shape("slots", p.source, f"({p.k}, N) with N from 1 to 2**30")
    else:
        raise ValueError(f"kind is {p.kind!r}; expected 'fresh', 'fixed' or 'slots'")
