"""Best matchings, from SciPy and in exact arithmetic, and seeded problems to hold against them."""

import math
from fractions import Fraction

import pytest
import torch


def pairs_of(block, columns):
    """Checks that `columns` is a matching within the block, and lists its costs."""
    rows = (columns >= 0).nonzero()[:, 0]
    assert (columns >= -1).all() and len(columns[rows].unique()) == len(rows)
    assert (rows < len(block)).all() and (columns < block.shape[1]).all()
    return block[rows, columns[rows]].double().tolist()


def scipys_pairs(block, max_cost):
    """Under a gate, a row that pays it is one that is left out."""
    solve = pytest.importorskip("scipy.optimize").linear_sum_assignment
    block = block.double() if max_cost is None else block.double().clamp(max=max_cost)
    return [x for x in block[solve(block)].tolist() if x != max_cost]


def exact_pairs(block, max_cost):
    """By a search over the subsets of a few columns, in fractions."""
    gate, best = Fraction(min(max_cost, 2**2000)), {0: (0, [])}
    for row in block.tolist():
        gains = [(1 << j, x, Fraction(x) - gate) for j, x in enumerate(row) if x < max_cost]
        for used, (total, pairs) in list(best.items()):
            for bit, x, gain in gains:
                if not used & bit and total + gain < best.get(used | bit, (1,))[0]:
                    best[used | bit] = total + gain, [*pairs, x]
    return min(best.values())[1]


def assert_best(block, columns, max_cost=None, oracle=scipys_pairs):
    ours, best = pairs_of(block, columns), oracle(block, max_cost)
    assert max_cost is None or all(x < max_cost for x in ours)
    extra = len(ours) - len(best)
    assert not extra or (max_cost is not None and math.isfinite(max_cost))
    terms = [*ours, *(-x for x in best), -extra * max_cost if extra else 0]
    assert abs(math.fsum(terms)) <= 1e-14 * math.fsum(map(abs, terms))


def padded(cost, rows, columns):
    """With NaN and both infinities outside the blocks."""
    r, c = map(torch.arange, cost.shape[1:])
    inside = (r < rows[:, None])[:, :, None] & (c < columns[:, None])[:, None]
    junk = torch.tensor([math.nan, math.inf, -math.inf, -1e30], dtype=cost.dtype)
    return cost.where(inside, junk[torch.randint(4, cost.shape)])


def random_sizes(count, r, c):
    """The first block is whole, and the next two are empty."""
    rows, columns = torch.randint(1, r + 1, (count,)), torch.randint(1, c + 1, (count,))
    rows[0], columns[0], rows[1], columns[2] = r, c, 0, 0
    return rows, columns
