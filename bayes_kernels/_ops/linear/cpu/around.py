"""PyTorch's products of the rows that are not masked, with one kernel on each side."""

import functools

import torch
from torch import Tensor

from bayes_kernels._ops.linear.cpu.library import DTYPES, Call
from bayes_kernels._ops.linear.problem import Gradients, Problem
from bayes_kernels._runtime import native
from bayes_kernels._runtime.native import view

# With fewer rows, widening a weight takes longer than a slow product in 16 bits.
_FEWEST_WIDENED_ROWS = 8


def live_rows(p: Problem) -> int:
    return p.input.shape[:-1].numel() if p.mask is None else int(p.mask.count_nonzero())


@functools.cache
def has_fast_products(dtype: torch.dtype) -> bool:
    """Without oneDNN's kernels, PyTorch multiplies 16 bits many times more slowly than fp32."""
    if dtype not in (torch.bfloat16, torch.float16):
        return True
    name = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()


def widens(dtype: torch.dtype, rows: int, backward: bool = False) -> bool:
    """Whether a product in this dtype is made in fp32. Backward, 16 bits are slower still."""
    return (backward or rows >= _FEWEST_WIDENED_ROWS) and not has_fast_products(dtype)


class Products:
    """The dtype and the rows of one call's products, and the kernels around them."""

    def __init__(self, p: Problem, backward: bool) -> None:
        for name, dtype in (("weight", p.weight.dtype), ("the result", p.dtype or p.input.dtype)):
            if dtype not in DTYPES:
                raise ValueError(f"{name} has dtype {dtype}; expected one of {DTYPES}")
        self.p, self.rows = p._replace(input=p.input.contiguous()), live_rows(p)
        self.skips = self.rows < p.input.shape[:-1].numel()
        wide = widens(p.weight.dtype, self.rows, backward)
        self.dtype = torch.float32 if wide else p.weight.dtype
        self.has_input_steps = bool(p.input_dropout_p) or p.input_norm_weight is not None
        self.has_steps = p.relu or p.gelu or bool(p.dropout_p) or p.norm_weight is not None

    def kernels(self, bias: Tensor | None) -> Call:
        p = self.p
        norms = [native.in_fp32(x) for x in p[4:8]]
        tensors = p.input, None, native.in_fp32(bias), p.residual, *norms, p.mask
        return Call(p, *tensors)

    def matrix_for(self, x: Tensor | None, width: int) -> Tensor:
        """`x` itself if it has the products' rows and dtype, and else an empty matrix."""
        if x is not None and self.fits(x):
            return x.view(-1, width)
        return self.p.input.new_empty(self.rows, width, dtype=self.dtype)

    def fits(self, x: Tensor) -> bool:
        return x.dtype == self.dtype and not self.skips

    def factor(self, kernels: Call) -> Tensor:
        """The input after its steps."""
        width = self.p.weight.shape[1]
        if self.fits(self.p.input) and not self.has_input_steps:
            return self.p.input.view(-1, width)
        factor = self.matrix_for(None, width)
        kernels("before", view(factor))
        return factor


def forward(p: Problem, out: Tensor, sums: Tensor | None) -> None:
    products = Products(p, backward=False)
    has_steps = products.has_steps or p.residual is not None or not products.fits(out)
    # In 16 bits the bias comes before the rounding, and in fp32 it is free in the kernel.
    later = has_steps and products.dtype == torch.float32
    kernels = products.kernels(p.bias if later else None)
    factor, weight = products.factor(kernels), p.weight.to(products.dtype).T
    product = products.matrix_for(out, len(p.weight))
    if later or p.bias is None:
        torch.mm(factor, weight, out=product)
    else:
        torch.addmm(p.bias, factor, weight, out=product)
    if has_steps:
        kernels("after", view(product), view(out), view(sums))


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: Gradients) -> None:
    products, (out, width) = Products(p, backward=True), p.weight.shape
    kernels = products.kernels(None)
    grad_weight = _room_for(grads.weight, products.dtype)
    bias, *norms = (_room_for(x, torch.float32) for x in (grads.bias, *grads[4:]))
    targets = view(grads.input), 0, *native.addresses(bias), view(grads.residual)
    targets += native.addresses(*norms)

    same = products.fits(grad_out) and not products.has_steps
    grad = products.matrix_for(grad_out if same else None, out)
    if not same or grads.bias is not None or grads.residual is not None:
        upstream = view(saved), view(grad_out)
        kernels("after_backward", *upstream, None if same else view(grad), targets)
    if any(x is not None for x in (grads.input, grads.input_norm_weight, grads.input_norm_bias)):
        grad_factor = products.matrix_for(grads.input, width)
        torch.mm(grad, p.weight.to(products.dtype), out=grad_factor)
        if products.has_input_steps or grads.input is None or not products.fits(grads.input):
            kernels("before_backward", view(grad_factor), targets)
    if grad_weight is not None:
        torch.mm(grad.T, products.factor(kernels), out=grad_weight)

    for wanted, found in zip((*grads[1:3], *grads[4:]), (grad_weight, bias, *norms), strict=True):
        if wanted is not None and found is not None and wanted is not found:
            wanted.copy_(found)


def _room_for(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Where `x` is computed in this dtype."""
    return x if x is None or x.dtype == dtype else torch.empty_like(x, dtype=dtype)
