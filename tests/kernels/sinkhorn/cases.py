"""Compares one call, in value and gradient, with the oracle."""

import torch

from bayes_kernels import gumbel_sinkhorn, sinkhorn
from tests.backends import assert_close_to_oracle
from tests.kernels.sinkhorn import oracle


def value_and_gradient(function, scores, grad_out):
    scores = scores.detach().requires_grad_()
    out = function(scores)
    return out.detach(), torch.autograd.grad(out, scores, grad_out.to(out))[0]


def noise_of(seed, device, n_samples, scores):
    """The noise that a generator with this seed gives, and such a generator."""
    generator = torch.Generator(device).manual_seed(seed)
    key = torch.randint(2**32, (2,), device=device, generator=generator).tolist()
    noise = oracle.gumbel_noise(key, (n_samples, scores.shape[:-2].numel(), *scores.shape[-2:]))
    return noise.view(n_samples, *scores.shape), generator.manual_seed(seed)


def _compare(target, fused, definition, scores, shape, tau, value=True):
    grad_out = torch.randn(shape).to(scores.dtype)
    actual = value_and_gradient(fused, scores.to(target.device), grad_out)
    exact = value_and_gradient(definition, scores.double(), grad_out)
    wide = torch.promote_types(scores.dtype, torch.float32)
    plain = [x.to(scores.dtype) for x in value_and_gradient(definition, scores.to(wide), grad_out)]
    assert actual[0].dtype == actual[1].dtype == scores.dtype
    if value:
        assert_close_to_oracle(actual[0], exact[0], plain[0], "value")
    # The gradient is a difference of terms of size grad_out / tau.
    floor = 16 * max(1, 1 / tau) if scores.dtype.itemsize >= 4 else None
    assert_close_to_oracle(actual[1], exact[1], plain[1], "gradient", floor)
    return actual


def check_sinkhorn(target, scores, tau=1.0, n_iters=20, sizes=None):
    there = None if sizes is None else sizes.to(target.device)
    return _compare(
        target,
        lambda x: sinkhorn(x, tau=tau, n_iters=n_iters, sizes=there, backend=target.backend),
        lambda x: oracle.sinkhorn(x, tau, n_iters, sizes),
        scores,
        scores.shape,
        tau,
    )


def check_gumbel(target, scores, n_samples=2, noise_scale=1.0, hard=False, tau=1.0, n_iters=20):
    noise, generator = noise_of(7, target.device, n_samples, scores)
    options = {"n_samples": n_samples, "noise_scale": noise_scale, "tau": tau, "n_iters": n_iters}
    out, grad = _compare(
        target,
        lambda x: gumbel_sinkhorn(
            x, **options, hard=hard, generator=generator, backend=target.backend
        ),
        lambda x: oracle.sinkhorn(x + noise_scale * noise.to(x.dtype), tau, n_iters),
        scores,
        noise.shape,
        tau,
        value=not hard,
    )
    if hard:
        assert_best_permutations(out, scores.double() + noise_scale * noise)
    return out, grad


def assert_best_permutations(out, noisy):
    assert ((out == 0) | (out == 1)).all()
    assert (out.sum(-1) == 1).all() and (out.sum(-2) == 1).all()
    rounding = 2e-7 * noisy.nan_to_num(neginf=0).abs().max().item()  # of the fp32 noisy scores
    for sample, weights in zip(out.flatten(0, -3), noisy.flatten(0, -3), strict=True):
        assert not oracle.has_better_matching(-weights, sample.argmax(-1), rounding)


def check_tau_as_a_tensor(target, n):
    scores, upstream = torch.randn(2, 2, n, n, device=target.device)
    scores[0, 0, 1] = -torch.inf

    def run(tau):
        torch.manual_seed(1)
        options = {"tau": tau, "n_iters": 3, "backend": target.backend}
        return value_and_gradient(lambda x: gumbel_sinkhorn(x, **options)[0], scores, upstream)

    for dtype in (torch.float64, torch.bfloat16):
        torch.testing.assert_close(
            run(torch.tensor(0.375, dtype=dtype).to(target.device)), run(0.375)
        )
