"""`draw_orders` on every backend, against plain Python."""

import math
import random
from statistics import NormalDist

import pytest
import torch

from bayes_kernels._private import (
    Orders,
    jittered_orders,
    learned_orders,
    matched_orders,
    repeated_orders,
)
from tests.backends import on, opcheck
from tests.kernels.philox import philox

each_target = on("draw_orders")
SAVED = [251, 255, 3, 200]


def fixed_uniform(*indices):
    """Stored models rely on these exact values."""
    word = int.from_bytes(bytes(SAVED), "little")
    for index in indices:
        word = (word + index * 0x61C88647) % 2**32
        word = (word ^ word >> 16) * 0x21F0AAAD % 2**32
        word = (word ^ word >> 15) * 0x735A2D97 % 2**32
        word ^= word >> 15
    return (word + 0.5) / 2**32


def fresh_uniform(key, m, i):
    return (philox([i // 4, m, 0, 0], key)[i % 4] + 0.5) / 2**32


def assert_orders(found, sort_keys, mask):
    """`sort_keys[m][rank]` orders each sample's ranks. Padding follows, in its own order."""
    rows = [[True] * len(sort_keys[0])] if mask is None else mask.tolist()
    assert found.positions.shape == (len(sort_keys), len(rows), len(sort_keys[0]))
    for b, row in enumerate(rows):
        real, padding = ([i for i, x in enumerate(row) if x == kind] for kind in (True, False))
        assert found.ranks[b].tolist() == [real.index(i) if x else -1 for i, x in enumerate(row)]
        for m, keys in enumerate(sort_keys):
            by_slot = [real[rank] for rank in sorted(range(len(real)), key=keys.__getitem__)]
            assert found.positions[m, b].argsort().tolist() == by_slot + padding


def draw_sizes(seed, target):
    """k, n and a mask, which has a full and an empty sample and is not contiguous."""
    pick = random.Random(seed).choice
    k, n = pick([1, 2, 5]), [0, 1, 2, 7, 64, 65, 150, 33][seed]
    mask = (torch.rand(n, 4) < torch.tensor([2, 0, 0.3, 0.8])).T.to(target.device)
    return k, n, pick([mask, mask, None, mask[:0]]) if seed < 4 else pick([mask, mask, None])


@each_target
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fresh", [False, True])
def test_jittered(target, seed, fresh):
    (k, n, mask), words = draw_sizes(seed, target), torch.randint(2**32, (2,)).tolist()
    key = torch.tensor(words) if fresh else torch.tensor(SAVED).bfloat16()
    uniforms = [
        [fresh_uniform(words, m, i) if fresh else fixed_uniform(m, i) for i in range(n)]
        for m in range(k)
    ]
    for spread in (0.0, 0.5, 4.0, math.inf):
        sort_keys = [
            [
                u if spread == math.inf else i + spread * NormalDist().inv_cdf(u)
                for i, u in enumerate(row)
            ]
            for row in uniforms
        ]
        found = jittered_orders(key.to(target.device), k, spread, n, mask, target.backend)
        assert_orders(found, sort_keys, mask)


def in_blocks(slots, n):
    return [[(i // len(row), row[i % len(row)]) for i in range(n)] for row in slots]


@each_target
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("block", [1, 9, 70])
def test_repeated_and_matched(target, seed, block):
    solve = pytest.importorskip("scipy.optimize").linear_sum_assignment
    k, n, mask = draw_sizes(seed, target)
    logits = torch.randn(k, block, block).mT
    rows = range(block)
    noise = [
        [[-math.log(-math.log(fixed_uniform(m, i, j))) for j in rows] for i in rows]
        for m in range(k)
    ]
    slots = [solve(x, maximize=True)[1].tolist() for x in logits + torch.tensor(noise)]
    rest, key = (n, mask, target.backend), torch.tensor(SAVED, device=target.device).float()
    assert_orders(matched_orders(logits.to(target.device), key, *rest), in_blocks(slots, n), mask)
    given = torch.tensor(slots, device=target.device)
    assert_orders(repeated_orders(given, *rest), in_blocks(slots, n), mask)


@each_target
def test_bad_slots_and_logits_still_give_permutations(target):
    slots = torch.tensor([[2**40, 1, -5, 1]], device=target.device)
    found = repeated_orders(slots, 6, None, target.backend)
    assert found.positions.tolist() == [[[3, 1, 0, 2, 5, 4]]]
    logits, key = torch.full((1, 4, 4), math.nan, device=target.device), slots[0].float().zero_()
    assert matched_orders(logits, key, 6, None, target.backend).positions.tolist() == [
        [[*range(6)]]
    ]


@on("draw_orders", reference=False)
def test_long_sequences_and_large_blocks_equal_the_reference(target):
    """Enough noise to reach the tails of both distributions."""
    key = torch.tensor(SAVED, device=target.device).float()
    logits = torch.zeros(2, 400, 400, device=target.device)
    for draw in (
        lambda backend: jittered_orders(key, 4, 300.0, 50_000, None, backend),
        lambda backend: matched_orders(logits, key, 400, None, backend),
    ):
        assert torch.equal(draw(target.backend).positions, draw("reference").positions)


def test_opcheck():
    mask = torch.rand(2, 9) < 0.5
    opcheck("draw_orders", "cpu", torch.ones(4), torch.randn(3, 4, 4), mask, "fixed", 3, 9, 0.0)


@on("learned_orders")
@pytest.mark.parametrize("seed", [0, 3, 5])
@pytest.mark.parametrize("block", [1, 9])
def test_learned(target, seed, block):
    solve = pytest.importorskip("scipy.optimize").linear_sum_assignment
    (k, n, mask), key = draw_sizes(seed, target), torch.randint(2**32, (2,))
    scores, upstream = torch.randn(2, k, block, block).mT
    ours, tau = scores.to(target.device).requires_grad_(), torch.tensor(0.7, device=target.device)
    *found, relaxed = learned_orders(ours, key.to(target.device), tau, n, mask, target.backend)
    tau.fill_(5)  # as annealing may
    (grad,) = torch.autograd.grad(relaxed, ours, upstream.to(target.device))

    def gumbel(m, i, j):
        word = philox([j, i // 4, m, 0], key.tolist())[i % 4]
        return -math.log(-math.log(((word >> 9) + 0.5) / 2**23))

    noise = [[[gumbel(m, i, j) for j in range(block)] for i in range(block)] for m in range(k)]
    logs = noisy = (scores.detach().double() + torch.tensor(noise)).requires_grad_()
    slots = [solve(x, maximize=True)[1].tolist() for x in noisy.detach()]
    assert_orders(Orders(*found), in_blocks(slots, n), mask)
    assert torch.equal(relaxed.cpu(), torch.eye(block).expand(k, -1, -1))
    logs = logs / 0.7
    for _ in range(20):
        logs = logs.log_softmax(2).log_softmax(1)
    product = logs.exp() @ torch.eye(block).double()[torch.tensor(slots)].mT
    (exact,) = torch.autograd.grad(product, noisy, upstream.double())
    torch.testing.assert_close(grad.cpu(), exact.float(), atol=1e-5, rtol=1e-4)
