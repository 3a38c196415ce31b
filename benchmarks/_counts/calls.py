"""Runs work on meta tensors, and lists its launches: Triton's, and PyTorch's own calls."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks._counts.driver import Launch, stand_in, stored_bytes
from benchmarks._counts.works import fused_dropout

# The calls that are known to launch more than one kernel.
_KERNELS = {
    "select_backward": 2,  # zeros, then a copy
    "native_layer_norm_backward": 2,  # the input's gradient, then the parameters'
    "_scaled_dot_product_flash_attention_backward": 3,  # a kernel before its sweep, and one after
}


class Call(NamedTuple):
    """One of PyTorch's."""

    name: str
    moved: int
    kernels: int


def launches(work: Callable[[], object], arch: int) -> list[Launch | Call]:
    _admit_meta_tensors()
    with (
        stand_in(arch) as found,
        _Recorder(found),
        mock.patch("torch.nn.functional.dropout", fused_dropout),
    ):
        work()
    return list(found)


def _admit_meta_tensors() -> None:
    import bayes_kernels

    for found in pkgutil.walk_packages(bayes_kernels.__path__, "bayes_kernels."):
        if found.name.endswith(".triton"):
            backend: Any = importlib.import_module(found.name)
            backend.DEVICE, backend.why_missing = "meta", lambda: None


class _Recorder(TorchDispatchMode):
    def __init__(self, found: list[Any]) -> None:
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace.startswith("bayes_kernels") and "triton" in f"{op} {args}":
            with self:  # Its real body, where a meta tensor would get only the shapes.
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        with self:  # `to` and `reshape` pass for views until they are taken apart.
            if (results := op.decompose(*args, **kwargs)) is not NotImplemented:
                return results
        results = op(*args, **kwargs)
        if not (op.is_view or "empty" in op.__name__ or "_unsafe_view" in op.__name__):
            given = () if "_like" in op.__name__ or "new_" in op.__name__ else args
            tensors = [x for x in tree_leaves((given, results)) if isinstance(x, Tensor)]
            if any(x.is_meta and x.numel() for x in tensors):
                name = op.overloadpacket.__name__
                self.found.append(
                    Call(name, sum(map(stored_bytes, tensors)), _KERNELS.get(name, 1))
                )
        return results
