"""Shortest augmenting paths in plain PyTorch, with the whole batch in step."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.problem import Problem
from bayes_kernels._runtime import sizes


def solve(p: Problem, out: Tensor) -> None:
    cost = p.cost.cpu() if p.cost.is_mps else p.cost  # which has no float64
    count, r, c = cost.shape
    if p.sizes is None:
        rows, columns = (torch.full((count,), n, device=cost.device) for n in (r, c))
    else:
        masks = sizes.inside(p.sizes, p.column_sizes, r, c)
        rows, columns = (x.sum(1).to(cost.device) for x in masks)
    found = rows.new_full((count, r), -1)
    for tall in (False, True):  # the shorter side is matched into the longer
        items = (((rows > columns) == tall) & (rows * columns > 0)).nonzero()[:, 0]
        if not len(items):
            continue
        blocks = _blocks(cost, items, rows[items], columns[items], p.maximize)
        shorter = torch.minimum(rows, columns)[items]
        row_of, solved = _match(blocks.mT if tall else blocks, shorter, p.gate)
        item, column = (row_of >= 0).nonzero(as_tuple=True)
        row = row_of[item, column]
        found[items[item], column if tall else row] = row if tall else column
        found[items[~solved]] = p.unsolved
    out.copy_(found)


def _blocks(cost: Tensor, items: Tensor, rows: Tensor, columns: Tensor, negated: bool) -> Tensor:
    """These items in float64, cut to their largest block, and forbidden outside their own."""
    cost = cost[items, : int(rows.max()), : int(columns.max())].double()
    in_rows, in_columns = sizes.inside(rows, columns, *cost.shape[1:])
    inside = in_rows.unsqueeze(2) & in_columns.unsqueeze(1)
    return (-cost if negated else cost).where(inside, math.inf)


def _match(cost: Tensor, rows: Tensor, gate: float | None) -> tuple[Tensor, Tensor]:
    """Each column's row or -1, among each item's first `rows`; and which items are solved."""
    solved = (cost > -math.inf).flatten(1).all(1)
    if gate is not None:
        cost = cost.where(cost < gate, math.inf)
    levels = _levels(cost)
    cost = cost - levels.unsqueeze(2)
    prices = torch.zeros_like(cost[:, 0])
    row_of = torch.full_like(prices, -1, dtype=torch.int64)
    for row in range(cost.shape[1]):
        adding = solved & (row < rows)
        end, came_from = _shortest_path(cost, levels, gate, prices, row_of, row, adding)
        if gate is None:
            solved &= (end >= 0) | ~adding
        _flip_path(row, end, came_from, row_of)
    return row_of, solved


def _levels(cost: Tensor) -> Tensor:
    """The first allowed cost of each row that is within a factor of two of it, or else 0.

    A row of huge, nearly equal costs, as padding makes, would round the other rows' away. Such
    costs lose the first exactly.
    """
    first = cost.gather(2, (cost < math.inf).byte().argmax(2, keepdim=True))
    gap = (cost - first).abs()
    close = (gap < torch.minimum(first.abs(), cost.abs())) | (cost == math.inf)
    return first[..., 0].where(close.all(-1) & first[..., 0].isfinite(), 0)


def _shortest_path(
    cost: Tensor, levels: Tensor, gate: float | None, prices: Tensor, row_of: Tensor, start: int,
    searching: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Dijkstra's search from row `start`, on costs less the columns' prices, which it updates.

    The path ends at the nearest free column. With a gate, it may be shorter to end at a matched
    one, and pay the gate to leave its row out. The gate is only compared, and never enters a price,
    so a huge one rounds nothing away.

    Returns the path's last column, or -1 if it has none, and the column before each column.
    """
    item = torch.arange(len(cost), device=cost.device)
    distance = cost[:, start] - prices
    came_from = torch.full_like(row_of, -1)
    settled = torch.zeros_like(row_of, dtype=torch.bool)
    end, reach = torch.full_like(item, -1), torch.zeros_like(prices[:, 0])
    leaving = -levels[:, start]  # the shortest path that leaves a row out, less the gate
    while searching.any():  # each turn settles a column
        nearest, column = distance.masked_fill(settled, math.inf).min(1)
        row = row_of[item, column]
        searching = searching & (nearest < (math.inf if gate is None else gate + leaving))
        reach = nearest.where(searching, reach)
        end = torch.where(searching & (row < 0), column, end)
        searching &= row >= 0
        settled[item, column] |= searching
        reduced = cost[item, row] - prices
        offset = nearest - reduced[item, column]
        through = reduced + offset.unsqueeze(1)
        shorter = (through < distance) & ~settled & searching.unsqueeze(1)
        distance = through.where(shorter, distance)
        came_from = column.unsqueeze(1).where(shorter, came_from)
        if gate is not None:
            without = offset - levels[item, row]
            better = searching & (without < leaving)
            leaving, end = without.where(better, leaving), column.where(better, end)
    prices += (distance - reach.unsqueeze(1)).where(settled, 0)
    return end, came_from


def _flip_path(start: int, end: Tensor, came_from: Tensor, row_of: Tensor) -> None:
    """Moves each row on the path to its next column, from the end back to the start."""
    item, column = torch.arange(len(end), device=end.device), end
    while (going := column >= 0).any():
        item, column = item[going], column[going]
        before = came_from[item, column]
        row_of[item, column] = row_of[item, before].where(before >= 0, start)
        column = before
