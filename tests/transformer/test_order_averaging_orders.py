import itertools
import math
import random

import numpy as np
import pytest

from bayesian_transformer.order_averaging._orders import draw_orders

SIZES = [(1, 1), (2, 1), (3, 5), (4, 4), (4, 20), (4, 23), (5, 115), (6, 20), (7, 21), (40, 3)]


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("n", "k"), SIZES)
def test_orders_are_distinct_permutations(n, k, balanced):
    orders = draw_orders(n, k, 0, balanced)
    assert len(orders) == len(set(orders)) == k
    assert all(sorted(order) == list(range(n)) for order in orders)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("k", [24, 25, 10**9])
def test_every_order_is_used_once_when_k_reaches_their_number(k, balanced):
    assert draw_orders(4, k, 0, balanced) == list(itertools.permutations(range(4)))


@pytest.mark.parametrize("balanced", [False, True])
def test_the_seed_alone_decides(balanced):
    state = random.getstate()
    assert draw_orders(6, 9, 1, balanced) == draw_orders(6, 9, 1, balanced)
    assert draw_orders(6, 9, 1, balanced) != draw_orders(6, 9, 2, balanced)
    assert random.getstate() == state


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_balanced_orders_give_each_item_each_slot_equally_often(n, k):
    for seed in range(5):
        counts = np.eye(n)[np.array(draw_orders(n, k, seed, balanced=True))].sum(0)
        assert k // n <= counts.min() <= counts.max() <= math.ceil(k / n)


def test_a_balanced_square_of_even_size_has_each_neighbour_pair_once():
    pairs = [pair for order in draw_orders(6, 6, 0, True) for pair in itertools.pairwise(order)]
    assert sorted(pairs) == list(itertools.permutations(range(6), 2))


@pytest.mark.parametrize("balanced", [False, True])
def test_no_order_is_favoured(balanced):
    orders = [order for seed in range(2400) for order in draw_orders(4, 5, seed, balanced)]
    _, counts = np.unique(orders, axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [500] * 24, atol=80)  # Four standard deviations.
