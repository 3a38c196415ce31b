"""Compares a plan with given sums, and its three gradients, with the oracle."""

import math

import torch

from bayes_kernels import sinkhorn
from tests.backends import assert_close_to_oracle
from tests.kernels.sinkhorn import oracle


def random_sums(count, r, c, zeros=0.0, total=1.0, sizes=None):
    """Each adds up to `total` inside its block. Outside it they are NaN."""
    sums = []
    for side, n in enumerate((r, c)):
        x = (torch.rand(count, n) + 0.05) * (torch.rand(count, n) >= zeros)
        x[:, 0] += 0.05
        inside = torch.arange(n) < (n if sizes is None else sizes[side][:, None])
        x = x * inside
        sums.append((total * x / x.sum(1, keepdim=True)).masked_fill(~inside, math.nan))
    return sums


def plan_and_gradients(function, inputs, upstream):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(out))]


def by_oracle(scores, a=None, b=None, sizes=None, n_iters=20, **options):
    """Block by block. `n_iters` may be a list, with a number for each."""
    out = scores.new_full(scores.shape, -math.inf if options.get("log") else 0)
    for m, x in enumerate(scores):
        r, c = x.shape if sizes is None else (int(side[m]) for side in sizes)
        if r and c:
            sums = (x.new_full((r,), c / r), x.new_ones(c)) if a is None else (a[m, :r], b[m, :c])
            positive = all((side > 0).all() for side in sums)
            solve = oracle.transport if positive else oracle.transport_by_scaling
            count = n_iters[m] if isinstance(n_iters, list) else n_iters
            out[m, :r, :c] = solve(x[:r, :c], *sums, n_iters=count, **options)
    return out


def check_plan(target, scores, sums=(), sizes=None, counts=None, tol=None, **options):
    """With `tol`, `counts` are the iterations that the matrices should take."""

    def ours(x, a=None, b=None):
        there = None if sizes is None else tuple(side.to(x.device) for side in sizes)
        given = {"row_sums": a, "col_sums": b, "sizes": there, "tol": tol}
        return sinkhorn(x, **given, **options, backend=target.backend)

    def definition(*inputs):
        return by_oracle(*inputs, sizes=sizes, **options | ({"n_iters": counts} if counts else {}))

    upstream, inputs = torch.randn(scores.shape).to(scores.dtype), (scores, *sums)
    actual = plan_and_gradients(ours, [x.to(target.device) for x in inputs], upstream)
    exact = plan_and_gradients(definition, [x.double() for x in inputs], upstream)
    plain = plan_and_gradients(definition, [x.float() for x in inputs], upstream)
    assert [x.dtype for x in actual] == [x.dtype for x in (scores, *inputs)]
    steepness = max(1, 1 / options.get("tau", 1))
    names = "value", "gradient", "gradient of row_sums", "gradient of col_sums"
    for name, got, wanted, usual in zip(names, actual, exact, plain, strict=False):
        got, zero = got.cpu(), wanted == -math.inf
        assert torch.equal(got == -math.inf, zero), name
        # Where fp32 overflows, it excuses nothing.
        usual = usual.where(usual.isfinite(), wanted).to(got.dtype)
        floor = None if name == "value" or got.dtype.itemsize < 4 else 32 * steepness
        # A plan's entries are judged beside its largest, however small that is.
        unit = 1 if name != "value" or options.get("log") else min(1, wanted.max().item() or 1)
        parts = (x.masked_fill(zero, 0) for x in (got, wanted, usual))
        assert_close_to_oracle(*(x if got.itemsize < 4 else x / unit for x in parts), name, floor)
    return [x.cpu() for x in actual]
