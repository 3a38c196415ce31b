"""Choose which orders of a list to average over."""

import itertools
import math
import random

Order = tuple[int, ...]


def draw_orders(n: int, k: int, seed: int, balanced: bool) -> list[Order]:
    """`k` distinct permutations of `range(n)`, or all of them if there are no more than `k`."""
    if k >= math.factorial(n):
        return list(itertools.permutations(range(n)))
    rng = random.Random(seed)
    orders: dict[Order, None] = {}  # A set that remembers the sequence of draws.
    while len(orders) < k:
        base = rng.sample(range(n), n)
        orders.update(dict.fromkeys(_latin_square(base) if balanced else [tuple(base)]))
    return list(orders)[:k]


def _latin_square(base: list[int]) -> list[Order]:
    """n orders in which each item takes each slot once.

    Two such squares hold the same orders or share none, so dropping repeats keeps the balance.
    The zigzag 0, 1, -1, 2, ... also varies each item's neighbours, which rotations would not.
    """
    n = len(base)
    zigzag = [(slot + 1) // 2 if slot % 2 else -slot // 2 for slot in range(n)]
    return [tuple(base[(row + step) % n] for step in zigzag) for row in range(n)]
