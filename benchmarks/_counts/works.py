"""The work that is counted."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]
Work = Callable[[], object]
BF16, PASSES, RADIUS = torch.bfloat16, 5, 8


def attention(shape: Shape, device: str, backward: bool, spread: float) -> Work:
    """The mean and its gradients; or the pooled variance."""
    from bayes_kernels import permuted_attention
    from bayes_kernels._private import attention_moments

    _, heads, n, _ = shape
    torch.manual_seed(0)
    positions = (torch.arange(n) + spread * torch.randn(PASSES, n)).argsort().argsort().to(device)
    *qkv, upstream = (torch.zeros(shape, dtype=BF16, device=device) for _ in range(4))
    bias = torch.zeros(heads, 2 * RADIUS + 1, device=device)
    arguments: Any = (*qkv, positions, bias)
    if backward:
        leaves = [x.requires_grad_() for x in (*qkv, bias)]
        return lambda: torch.autograd.grad(permuted_attention(*arguments), leaves, upstream)
    rest: Any = {"relaxed": None, "ranks": None, "query_mask": None}
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)  # as in a layer
    arguments = q, k, v, positions, bias, None, 0, False
    return torch.no_grad()(lambda: attention_moments(*arguments, **rest))


def flash(shape: Shape, device: str, **tiles: int) -> Work:
    from benchmarks._counts import flash

    return functools.partial(flash.run, shape, device, **tiles)


def layer(shape: Shape, device: str, training: bool) -> Work:
    from bayesian_transformer import BayesianExpectationTransformerLayer

    _, heads, _, d = shape
    config = {"d_model": heads * d, "n_heads": heads, "dropout": 0.1, "radius": RADIUS}
    model = BayesianExpectationTransformerLayer(config | {"k_permutations": PASSES})
    model.to(device, BF16).train(training)
    x = _tokens(shape, device)
    if training:
        return _step(model, lambda x: model(x)["hidden_states"], x)
    return torch.no_grad()(lambda: model(x, return_uncertainty=True))


def standard_layer(shape: Shape, device: str, training: bool) -> Work:
    """PyTorch's layer, with the calls that it makes on a GPU."""
    _, heads, _, d = shape
    model: Any = nn.TransformerEncoderLayer(heads * d, heads, 4 * heads * d, 0.1, batch_first=True)
    model.to(device, BF16)
    x = _tokens(shape, device)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: None = None, p: float = 0, *_: Any) -> Tensor:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, p)[0]

    def forward(x: Tensor) -> Tensor:
        with (
            mock.patch.object(functional, "scaled_dot_product_attention", attend),
            mock.patch.object(functional, "dropout", fused_dropout),
        ):
            return model(x)

    def fast_path() -> Tensor:
        """The least that its fused inference call can do."""
        own = model.self_attn
        qkv = functional.linear(x, own.in_proj_weight, own.in_proj_bias).unflatten(2, (3, heads, d))
        attended = attend(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        y = model.norm1(own.out_proj(attended).add_(x)).flatten(0, 1)
        features = torch._addmm_activation(model.linear1.bias, y, model.linear1.weight.T)
        return model.norm2(model.linear2(features).add_(y))

    return _step(model, forward, x) if training else torch.no_grad()(fast_path)


def fused_dropout(x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
    """What dropout is on a GPU."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _tokens(shape: Shape, device: str) -> Tensor:
    batch, heads, n, d = shape
    return torch.zeros(batch, n, heads * d, dtype=BF16, device=device)


def _step(model: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Work:
    leaves, upstream = [x.requires_grad_(), *model.parameters()], torch.zeros_like(x)
    return lambda: torch.autograd.grad(forward(x), leaves, upstream, allow_unused=True)


def hard_samples(shape: Shape, device: str) -> Work:
    from bayes_kernels import gumbel_sinkhorn

    scores = torch.zeros(shape, device=device, requires_grad=True)
    upstream = torch.zeros(1, *shape, device=device)
    return lambda: torch.autograd.grad(gumbel_sinkhorn(scores, hard=True), scores, upstream)


def sinkhorn_loop(shape: Shape, device: str) -> Work:
    scores, upstream = torch.zeros(2, *shape, device=device).unbind()
    scores = scores.clone().requires_grad_()

    def step() -> object:
        logs = scores - torch.empty_like(scores).exponential_().log_()
        for _ in range(20):
            logs = logs.log_softmax(-1).log_softmax(-2)
        return torch.autograd.grad(logs.exp(), scores, upstream)

    return step


def assignment(shape: Shape, device: str) -> Work:
    from bayes_kernels import linear_assignment

    torch.manual_seed(0)
    cost = torch.randn(shape).to(device)
    return lambda: linear_assignment(cost, check=False)
