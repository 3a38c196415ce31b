"""Registers an op with torch.library, so that it works under autograd, torch.func and compile."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0  # no public function says this under torch.compile


def in_backward() -> bool:
    """Whether a backward pass is running this code, as it does to repeat a checkpoint."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_watched() -> bool:
    """Whether anything traces or transforms PyTorch's calls, and would miss a direct one."""
    return (
        torch.compiler.is_compiling()
        or in_forward_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def define_op(
    qualified: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    vmap: Callable[..., Any] | None = None,
    waits: bool = False,
) -> Callable[..., Any]:
    """Defines the op "namespace::name", and returns a function that calls it.

    The op returns a tensor or a tuple of tensors, and takes its arguments by position.
    Without `backward`, differentiating it is an error. Without `vmap`, a batch is a loop.
    One that `waits` for a GPU is kept out of the CUDA graphs of torch.compile.
    """
    namespace, name = qualified.split("::")
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits]
    torch.library.define(qualified, schema, tags=tags)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    op = getattr(getattr(torch.ops, namespace), name).default

    def refuse(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            f"{qualified} has no derivative. For second derivatives, use backend='reference', "
            "or for a whole model set BAYES_KERNELS_BACKEND=reference."
        )

    backward = backward or refuse
    setup_context = setup_context or (lambda ctx, inputs, output: None)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context)
    torch.library.register_vmap(qualified, vmap or _looped(op, fake))

    def forward(*args: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            return op(*args)
        # Gradients are off here, so the op's own autograd step, in Python, would only take time.
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    # Function.apply looks the signature up on every call, which is slow unless it is stored.
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    # torch.func.grad rejects the formula that register_autograd installs, but takes this one.
    members = {
        "forward": staticmethod(forward),
        "setup_context": staticmethod(setup_context),
        "backward": staticmethod(backward),
        "generate_vmap_rule": True,
    }
    function: Any = type(name, (torch.autograd.Function,), members)

    def call(*args: Any) -> Any:
        if name.endswith("_backward") and in_forward_mode():  # the op would drop the tangents
            refuse(None)
        if torch.compiler.is_compiling():
            return op(*args)
        return function.apply(*args) if torch.is_grad_enabled() else forward(*args)

    return call


def define_composite(name: str, schema: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `torch.ops.bayes_kernels.<name>` as the calls that `run` makes, each time anew."""
    qualified = f"bayes_kernels::{name}"
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "CompositeImplicitAutograd", run)
    return getattr(torch.ops.bayes_kernels, name).default


def define_mutation(name: str, schema: str, run: Callable[..., None]) -> Callable[..., None]:
    """Defines an op that only writes to an argument. A traced graph then calls `run` as it is."""
    qualified = f"bayes_kernels::{name}"
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, lambda *args: None)
    op = getattr(torch.ops.bayes_kernels, name).default

    def call(*args: Any) -> None:
        with torch.no_grad():
            (op if torch.compiler.is_compiling() else run)(*args)

    return call


def _looped(op: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    def rule(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        def call(function: Callable[..., Any], pick: Callable[[Tensor, int], Tensor]) -> Any:
            pairs = zip(args, dims, strict=True)
            return function(*(pick(x, dim) if isinstance(dim, int) else x for x, dim in pairs))

        size = info.batch_size
        results = [call(op, lambda x, dim, i=i: x.select(dim, i)) for i in range(size)]  # type: ignore[misc]
        # An empty batch still needs the results' shapes.
        results = results or [call(fake, lambda x, dim: x.sum(dim, dtype=x.dtype))]
        if isinstance(results[0], Tensor):
            return torch.stack(results)[:size], 0
        stacked = tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return rule
