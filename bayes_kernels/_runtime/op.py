"""What every op is made of, and how PyTorch sees it.

An op is registered at two levels, as `scaled_dot_product_attention` is:

- `torch.ops.bayes_kernels.<name>` says what is computed, and chooses a backend each time it runs.
  An exported program holds this one, so it follows its tensors to another device or dtype.
- `torch.ops.bayes_kernels_<backend>.<name>` and `<name>_backward` are one backend's kernels. The
  last result of the first is whatever that backend wants to see again in the second.

Both check their arguments, so native code never relies on its caller.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from bayes_kernels._runtime import backends
from bayes_kernels._runtime.library import define_composite, define_op

P = TypeVar("P", bound=tuple[Any, ...])
Tensors = tuple[Tensor, ...]
Optionals = Sequence[Tensor | None]


class Layout(NamedTuple):
    """A tensor that is yet to be allocated: contiguous, or with its axes -3 and -2 swapped."""

    shape: Sequence[int]
    dtype: torch.dtype
    swapped: bool = False

    def empty(self, like: Tensor) -> Tensor:
        if not self.swapped:
            return like.new_empty(self.shape, dtype=self.dtype)
        *leading, a, b, last = self.shape
        return like.new_empty(*leading, b, a, last, dtype=self.dtype).transpose(-3, -2)

    def check(self, name: str, x: Tensor, like: Tensor) -> None:
        if (x.shape, x.dtype, x.device) != (tuple(self.shape), self.dtype, like.device):
            raise ValueError(
                f"{name} is {x.dtype} {tuple(x.shape)} on {x.device}; expected {self.dtype} "
                f"{tuple(self.shape)} on {like.device}"
            )


NOTHING = Layout((0,), torch.float32)


class Op(Generic[P]):
    """A subclass describes one op, and its instance runs it.

    A problem `P` is a named tuple of the op's arguments: the differentiable tensors, the other
    tensors, and then the rest. Its first tensor has the device and dtype that choose the backend.
    `kernels` is always the module of a fused backend.
    """

    name: ClassVar[str]
    problem: Callable[..., P]
    arguments: ClassVar[str]  # the problem's fields, as in a schema
    n_results: ClassVar[int] = 1
    n_differentiable: ClassVar[int] = 0
    waiting_backends: ClassVar[tuple[str, ...]] = ()  # those whose forward may wait for a GPU

    def checked(self, p: P) -> P:
        """Refuses a bad problem, and gives a good one in the form that the backends take."""
        raise NotImplementedError

    def obstacle(self, p: P) -> str | None:
        """What the fused backends cannot do in this problem, which is not checked yet."""
        return None

    def suits_kernels(self, p: P) -> bool:
        """Whether a fused backend, if it can run, is also the fastest."""
        return True

    def preferred(self, p: P) -> str | None:
        """A backend that beats the default on this problem. It is taken if it is built already."""
        return None

    def in_pytorch(self, p: P, chosen: str, named: str | None) -> Tensors:
        """The results from a backend that is plain PyTorch, such as the reference."""
        raise NotImplementedError

    def results(self, p: P) -> Sequence[Layout]:
        raise NotImplementedError

    def saved(self, kernels: Any, p: P, for_backward: bool) -> Layout:
        return kernels.saved_layout(p) if self.n_differentiable else NOTHING

    def forward(self, kernels: Any, p: P, results: Tensors, saved: Tensor) -> None:
        """Fills in `results` and `saved`."""
        raise NotImplementedError

    def to_keep(self, p: P, results: Tensors, saved: Tensor) -> tuple[P, Tensor]:
        """What autograd holds until the backward pass."""
        return p, saved

    def kept(self, kernels: Any, p: P) -> Layout:
        """The layout of the tensor from `to_keep`."""
        return self.saved(kernels, p, True)

    def gradients(self, p: P, wanted: Sequence[bool]) -> Sequence[Layout]:
        """One for each differentiable argument."""
        return [
            Layout(x.shape, x.dtype) if x is not None and needed else NOTHING
            for x, needed in zip(p, wanted, strict=False)
        ]

    def backward(
        self, kernels: Any, p: P, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        """Fills in `grads`. At least one of `upstream`, the results' gradients, is a tensor."""
        raise NotImplementedError

    # A rule for torch.vmap, as `rule(kernel, info, dims, *arguments)`. Without one it is a loop.
    batched: Callable[..., Any] | None = None

    def __init__(self, *kernel_backends: str) -> None:
        self._n_tensors = self.arguments.count("Tensor")
        self._kernels = {backend: self._define_kernel(backend) for backend in kernel_backends}
        schema = f"({self.arguments}) -> {_tensors(self.n_results)}"
        self._composite = define_composite(self.name, schema, self._run_composite)

    def __call__(self, p: P, backend: str | None) -> Tensors:
        if torch.compiler.is_exporting() and backend is None and not self.obstacle(p):
            results = self._composite(*p)
            return (results,) if self.n_results == 1 else results
        return self.run(p, backend)

    def run(self, p: P, backend: str | None) -> Tensors:
        chosen = self.choose(p, backend, p[0].dtype)
        if chosen in backends.IN_PYTORCH:
            return self.in_pytorch(self.checked(p), chosen, backend)
        return self.launch(p, chosen)

    def choose(self, p: P, backend: str | None, dtype: torch.dtype) -> str:
        device = p[0].device.type
        return backends.choose(
            self.name,
            backend,
            device,
            dtype,
            self.obstacle(p),
            self.suits_kernels(p),
            self.preferred(p),
        )

    def launch(self, p: P, backend: str) -> Tensors:
        for_backward = torch.is_grad_enabled() or torch.compiler.is_exporting()
        return self._kernels[backend](*p, for_backward)[:-1]

    def _run_composite(self, *arguments: Any) -> Any:
        results = self.run(self.problem(*arguments), None)
        return results[0] if self.n_results == 1 else results

    def _define_kernel(self, backend: str) -> Callable[..., Tensors]:
        qualified = f"bayes_kernels_{backend}::{self.name}"
        hooks: dict[str, Any] = {}
        if self.batched:
            hooks["vmap"] = lambda *rule: self.batched(self._kernels[backend], *rule)
        if self.n_differentiable:
            upstream = "".join(f"Tensor? upstream{i}, " for i in range(self.n_results))
            backward = define_op(
                f"{qualified}_backward",
                f"(Tensor saved, int wanted, {upstream}{self.arguments})"
                f" -> {_tensors(self.n_differentiable)}",
                partial(self._backward, backend, True),
                partial(self._backward, backend, False),
            )
            hooks["setup_context"] = self._setup_context
            hooks["backward"] = partial(self._differentiate, backward)
        return define_op(
            qualified,
            f"({self.arguments}, bool for_backward) -> {_tensors(self.n_results + 1)}",
            partial(self._forward, backend, True),
            partial(self._forward, backend, False),
            waits=backend in self.waiting_backends,
            **hooks,
        )

    def _admit(self, backend: str, real: bool, arguments: Sequence[Any]) -> tuple[Any, P]:
        """Tracing gives tensors that are not `real`, and needs only the results' layouts."""
        p = self.checked(self.problem(*arguments))
        if real:
            backends.resolve(self.name, backend, p[0].device.type, p[0].dtype, self.obstacle(p))
        return backends.module(self.name, backend), p

    def _forward(self, backend: str, real: bool, *arguments: Any) -> Tensors:
        kernels, p = self._admit(backend, real, arguments[:-1])
        results = tuple(layout.empty(p[0]) for layout in self.results(p))
        saved = self.saved(kernels, p, arguments[-1]).empty(p[0])
        if real:
            self.forward(kernels, p, results, saved)
        return *results, saved

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        # `saved` stays in the graph, so that a second derivative through it reaches the refusal.
        p, saved = self.to_keep(self.problem(*inputs[:-1]), output[:-1], output[-1])
        ctx.save_for_backward(saved, *p[: self._n_tensors])
        ctx.options, ctx.for_backward = p[self._n_tensors :], inputs[-1]
        ctx.set_materialize_grads(False)  # a result that the loss ignores then costs nothing

    def _differentiate(self, backward: Any, ctx: Any, *upstream: Tensor | None) -> Optionals:
        needed, count = ctx.needs_input_grad, self.n_differentiable
        if all(grad is None for grad in upstream[:-1]):
            return (None,) * len(needed)
        if not ctx.for_backward:
            raise RuntimeError(f"{self.name} was traced with gradients off; trace it with them on.")
        saved, *tensors = ctx.saved_tensors
        wanted = sum(1 << i for i in range(count) if needed[i])
        grads = backward(saved, wanted, *upstream[:-1], *tensors, *ctx.options)
        grads = (grads,) if count == 1 else grads
        return tuple(grads[i] if wanted >> i & 1 else None for i in range(len(needed)))

    def _backward(self, backend: str, real: bool, saved: Tensor, bits: int, *rest: Any) -> Any:
        upstream = rest[: self.n_results]
        kernels, p = self._admit(backend, real, rest[self.n_results :])
        wanted = [bool(bits >> i & 1) for i in range(self.n_differentiable)]
        grads = tuple(layout.empty(p[0]) for layout in self.gradients(p, wanted))
        if real:
            self.kept(kernels, p).check("saved", saved, p[0])
            if all(grad is None for grad in upstream):
                raise ValueError("every upstream gradient is None; expected a tensor")
            for layout, grad in zip(self.results(p), upstream, strict=True):
                if grad is not None:
                    layout.check("an upstream gradient", grad, p[0])
            self.backward(kernels, p, saved, upstream, grads)
        return grads[0] if self.n_differentiable == 1 else grads


def _tensors(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
