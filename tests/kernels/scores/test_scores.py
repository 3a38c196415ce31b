"""The ops of the running moments on every backend, against float64."""

import math

import pytest
import torch

from bayes_kernels._private import Batch, Moments, distance_scores, observe, state_size
from tests.backends import on, opcheck
from tests.kernels.scores import oracle

each_target = on("distance_scores")


def draw(batch, n, mixing, shift):
    tokens = torch.randn(batch, n, len(mixing)) @ mixing + shift
    real = torch.rand(batch, n) < torch.rand(batch, 1) + 0.3
    real[0, 0], real[1:2] = True, False
    tokens = tokens.masked_fill(~real[..., None], math.nan).mT.contiguous().mT
    return tokens, real, torch.randn(batch).exp(), torch.randn(batch, n).exp()


def for_oracle(tokens, real, estimate, token_estimate):
    samples = [x[kept].double().numpy() for x, kept in zip(tokens, real, strict=True) if kept.any()]
    return samples, [x.double().numpy() for x in (estimate[real.any(1)], token_estimate[real])]


@each_target
@pytest.mark.parametrize(
    ("batch", "n", "d", "rank", "shift"),
    [
        (5, 9, 1, 1, 0),
        (1, 3, 40, 40, 0),  # fewer samples, and tokens, than channels
        (4, 200, 67, 67, 100),  # more tokens than are picked
        (400, 2, 16, 3, 0),
        (6, 40, 260, 2, 0),
    ],
    ids=str,
)
def test_the_state_and_the_scores(target, batch, n, d, rank, shift):
    state, exact = torch.zeros(state_size(d), device=target.device), oracle.State(d)
    mixing = torch.randn(rank, d) / math.sqrt(rank)
    for step in range(8):  # the last few do not all renew the whitening
        tensors = draw(batch, n, mixing, shift)
        if step < 2:  # the heads have not trained yet
            tensors = (*tensors[:2], *(0 * x for x in tensors[2:]))
        ours, real = Batch(state, *(x.to(target.device) for x in tensors)), tensors[1]
        total, distance, by_token = (x.cpu() for x in distance_scores(ours, target.backend))
        assert not (by_token[~real].any() or total[~real.any(1)].any())
        if step:
            of_samples, of_tokens = exact.scores(*for_oracle(*tensors))
            found = total[real.any(1)], distance[real.any(1)], by_token[real]
            for x, expected in zip(found, (*of_samples, of_tokens[0]), strict=True):
                torch.testing.assert_close(x, torch.tensor(expected).float(), atol=0, rtol=5e-3)
        else:
            assert not (total.any() or by_token.any())
        observe(ours, backend=target.backend)
        exact.add(*for_oracle(*tensors))
    moments = Moments.of(state.cpu(), d)
    for index, stream in enumerate(exact.streams):
        expected = [torch.tensor(x).float() for x in stream.moments()]
        found = [moments.mean[index], moments.covariance[index]]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@each_target
@pytest.mark.parametrize("value", [0.0, 3.0, 1e30, math.nan])
def test_constant_and_enormous_tokens_leave_a_finite_state(target, value):
    state, tokens = torch.zeros(state_size(8)), torch.full((3, 4, 8), value)
    tokens[0] *= -1 if value > 3 else 1
    batch = Batch(state.to(target.device), tokens.to(target.device), None, None, None)
    for _ in range(3):
        observe(batch, backend=target.backend)
    assert batch.state.isfinite().all() and batch.state.any() == (value <= 3)
    other = batch._replace(tokens=1e10 * torch.randn_like(batch.tokens))
    assert all(x.isfinite().all() for x in distance_scores(other, target.backend))


def test_a_stored_head_scores_alone_and_alike_on_each_backend():
    state = torch.zeros(state_size(4))
    Moments.of(state, 4).levels[2, 0] = 1e-6
    batch = Batch(state, torch.randn(3, 2, 4), None, torch.tensor([1, math.e, 0]), None)
    expected = torch.tensor(oracle.score(torch.tensor([0.0, 1, -2]).numpy())).float()
    for backend in ("cpu", "reference"):
        torch.testing.assert_close(distance_scores(batch, backend).total, expected)


def test_the_thread_count_changes_no_bit():
    batches, found, before = (
        [draw(9, 70, torch.eye(50), 0) for _ in range(3)],
        [],
        torch.get_num_threads(),
    )
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            state = torch.zeros(state_size(50))
            for tensors in batches:
                observe(Batch(state, *tensors), backend="cpu")
            found.append([state, *distance_scores(Batch(state, *tensors), "cpu")])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.slow
def test_opcheck():
    state, tensors = torch.zeros(state_size(4)), (torch.randn(2, 3, 4), None, None, None)
    for name in ("distance_scores", "batch_moments"):
        opcheck(name, "cpu", state, *tensors)
    opcheck(
        "merged_moments", "cpu", state, torch.ops.bayes_kernels.batch_moments(state, *tensors), 4
    )
