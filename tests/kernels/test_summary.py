"""`pass_summary` on every backend, against float64."""

import pytest
import torch

from bayes_kernels._private import pass_summary
from tests.backends import assert_close_to_oracle, on, opcheck


def oracle(mean, variance, features, mask):
    pooled = [torch.einsum("bnd->bd", x) / mask.sum(1, keepdim=True) for x in (mean, variance)]
    peaks = torch.cat([features.new_zeros(len(mean), 1, features.shape[2]), features], 1).max(1)[0]
    moments = torch.cat([pooled[0], (pooled[1] + 1e-8) ** 0.5], 1)
    return moments, peaks, pooled[1].mean(1), variance.mean(2)


def results(function, tensors, mask, used):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, seeded = function(*leaves, mask), torch.Generator().manual_seed(1)
    loss = sum(
        (out[i] * torch.randn(out[i].shape, generator=seeded).to(out[i])).sum() for i in used
    )
    return *out, *torch.autograd.grad(loss, leaves, materialize_grads=True)


@on("pass_summary")
@pytest.mark.parametrize("used", [(0, 1, 2, 3), (0,), (1, 3)], ids=str)
@pytest.mark.parametrize(
    "sizes", [(3, 150, 32, 150, 70), (2, 5, 1, 1, 9), (4, 9, 19, 0, 3), (0, 4, 8, 4, 8)], ids=str
)
def test_values_and_gradients(target, sizes, used):
    batch, n, d, m, c = sizes
    mask = torch.rand(batch, n) < 0.7
    mask[:, 0] = True
    moments = (x * mask[..., None] for x in (torch.randn(batch, n, d), torch.rand(batch, n, d)))
    tensors = [*moments, torch.randn(batch, c, m).mT]

    def ours(*arguments):
        return pass_summary(*(x.to(target.device) for x in arguments), target.backend)

    found, plain = (results(function, tensors, mask, used) for function in (ours, oracle))
    exact = results(oracle, [x.double() for x in tensors], mask, used)
    for index, three in enumerate(zip(found, exact, plain, strict=True)):
        assert_close_to_oracle(*three, str(index))


@pytest.mark.slow
def test_opcheck():
    opcheck(
        "pass_summary",
        "cpu",
        *(torch.rand(2, 3, 4, requires_grad=True) for _ in range(3)),
        None,
        None,
    )
