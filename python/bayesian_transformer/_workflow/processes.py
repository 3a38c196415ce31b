"""Where a command runs: on which device, and under `torchrun` in which process."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bayesian_transformer._data.errors import DataError

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def device_named(name: str | None) -> torch.device:
    """By default a GPU, if there is one. Under `torchrun`, each process takes its own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise DataError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def batch_tokens(device: torch.device) -> int:
    return 2048 if device.type == "cpu" else 32768


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def of_first(value: T) -> T:
    """The first process's value, in all of them."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def gathered(value: T) -> list[T]:
    """Every process's value in the first, and nothing in the others."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count() if rank() == 0 else []
    dist.gather_object(value, values or None)
    return values


def replicated(network: nn.Module, sparse: list[str]) -> nn.Module:
    """Under DDP, less the parameters with these names: `average_sparse` takes their gradients."""
    if count() == 1:
        return network
    wrapper = nn.parallel.DistributedDataParallel
    wrapper._set_params_and_buffers_to_ignore_for_model(network, sparse)
    return wrapper(network, broadcast_buffers=False)


def average_sparse(parameter: Tensor) -> None:
    """Exchanges only the rows that have a gradient, which DDP does for `nn.Embedding` alone."""
    if count() == 1 or parameter.grad is None:
        return
    own = parameter.grad.coalesce()
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, (own.indices().cpu(), own.values().cpu()))
    indices, values = torch.cat([x for x, _ in parts], 1), torch.cat([x for _, x in parts])
    mean = torch.sparse_coo_tensor(indices, values / count(), own.shape, check_invariants=False)
    parameter.grad = mean.to(parameter.device)
