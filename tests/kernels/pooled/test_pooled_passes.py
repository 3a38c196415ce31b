"""`pooled_passes` on every backend, against float64."""

import math

import pytest
import torch

from bayes_kernels._private import PassesToPool, pooled_passes
from tests.backends import assert_close_to_oracle, on


def oracle(passes, residual, projection, shift, gain, offset, weight, bias, mask, eps):
    real = mask[..., None]
    mean = passes.sum(0) / len(passes)
    x = torch.cat([mean[None], passes]) @ projection.T + shift + residual
    x = x - x.mean(3, keepdim=True)
    x = x / (x.square().mean(3, keepdim=True) + eps).sqrt() * gain + offset
    features = (x @ weight.T + bias).where(real, 0)
    peaks = torch.nn.functional.pad(features, (0, 0, 0, 1)).amax(2).transpose(0, 1)
    return *(y.where(real, 0) for y in (mean, (passes - mean).square().mean(0), x[0])), peaks


def draw(k, batch, n, d, out):
    """Most tokens have the same row in several passes."""
    passes, mask = torch.randn(k, batch, n, d), torch.rand(batch, n) < 0.7
    passes = passes.gather(0, torch.randint(k, (k, batch, n, 1)).expand_as(passes))
    mask[1:2] = False
    tokens = (x.masked_fill(~mask[..., None], math.nan) for x in (passes, torch.randn(batch, n, d)))
    weights = (torch.randn(size) / 4 for size in ((d, d), d, d, d, (out, d), out))
    return [*tokens, *weights], mask


@on("pooled_passes")
@pytest.mark.parametrize(
    "sizes",
    [
        (5, 3, 150, 32, 70),
        (1, 2, 7, 1, 1),
        (20, 3, 9, 19, 130),
        (3, 1, 5, 300, 9),
        (2, 0, 4, 8, 8),
        (2, 2, 0, 8, 8),
    ],
    ids=str,
)
def test_values(target, sizes):
    tensors, mask = draw(*sizes)
    moved = (x.to(target.device) for x in (*tensors, mask))
    found = pooled_passes(PassesToPool(*moved, 1e-5), target.backend)
    exact, plain = oracle(*(x.double() for x in tensors), mask, 1e-5), oracle(*tensors, mask, 1e-5)
    for name, *results in zip(found._fields, found, exact, plain, strict=True):
        assert_close_to_oracle(*results, name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_named_kernel_takes_16_bits_in_fp32(dtype):
    tensors, mask = draw(3, 3, 20, 8, 5)
    narrow = [x.to(dtype) for x in tensors]
    found = pooled_passes(PassesToPool(*narrow, mask, 1e-5), "cpu")
    assert [x.dtype for x in found] == [dtype, torch.float32, dtype, dtype]
    for ours, exact in zip(found, oracle(*(x.double() for x in narrow), mask, 1e-5), strict=True):
        torch.testing.assert_close(ours, exact.to(ours.dtype))


@on("pooled_passes")
def test_nan_reaches_its_own_pass_and_the_mean_alone(target):
    tensors, mask = draw(3, 1, 70, 8, 5)
    tensors[0][1, 0, mask[0].nonzero()[3]] = math.nan
    moved = (x.to(target.device) for x in (*tensors, mask))
    peaks = pooled_passes(PassesToPool(*moved, 1e-5), target.backend).peaks[0]
    assert peaks.isnan().sum(1).tolist() == [5, 0, 5, 0]
