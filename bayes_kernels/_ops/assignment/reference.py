"""Shortest augmenting paths in plain PyTorch, with the whole batch in step."""

import math

import torch
from torch import Tensor


def solve(cost: Tensor, maximize: bool, out: Tensor) -> None:
    cost = cost.cpu() if cost.is_mps else cost  # which has no float64
    cost = _levelled(-cost.double() if maximize else cost.double())
    count, rows, columns = cost.shape
    solvable = (cost > -math.inf).flatten(1).all(1)
    prices = cost.new_zeros(count, columns)
    row_of = torch.full_like(prices, -1, dtype=torch.int64)
    column_of = row_of.new_full((count, rows), -1)
    for row in range(rows):
        end, came_from = _shortest_path(cost, prices, row_of, row, solvable)
        solvable &= end >= 0
        _flip_path(end, came_from, row_of, column_of)
    out.copy_(column_of.where(solvable.unsqueeze(1), -1))


def _levelled(cost: Tensor) -> Tensor:
    """Takes the first cost off each row that is within a factor of two of it, which is exact.

    A row of huge, nearly equal costs, as padding makes, would round the other rows' away.
    """
    first = cost[..., :1]
    gap = (cost - first).abs()
    close = (gap < torch.minimum(first.abs(), cost.abs())) | (cost == math.inf)
    return torch.where(close.all(-1, keepdim=True) & first.isfinite(), cost - first, cost)


def _shortest_path(
    cost: Tensor, prices: Tensor, row_of: Tensor, start: int, searching: Tensor
) -> tuple[Tensor, Tensor]:
    """Dijkstra's search from row `start`, on costs less the columns' prices, which it updates.

    Returns the nearest free column (-1 if none is in reach), and the row before each column.
    """
    item = torch.arange(len(cost), device=cost.device)
    distance = cost[:, start] - prices
    came_from = torch.full_like(row_of, start)
    settled = torch.zeros_like(row_of, dtype=torch.bool)
    end = torch.full_like(item, -1)
    while searching.any():  # each turn settles a column
        nearest, column = distance.masked_fill(settled, math.inf).min(1)
        row = row_of[item, column]
        searching = searching & (nearest < math.inf)
        end = torch.where(searching & (row < 0), column, end)
        searching &= row >= 0
        settled[item, column] |= searching
        reduced = cost[item, row] - prices
        through = reduced + (nearest - reduced[item, column]).unsqueeze(1)
        shorter = (through < distance) & ~settled & searching.unsqueeze(1)
        distance = through.where(shorter, distance)
        came_from = row.unsqueeze(1).where(shorter, came_from)
    prices += (distance - distance[item, end].unsqueeze(1)).where(settled, 0)
    return end, came_from


def _flip_path(end: Tensor, came_from: Tensor, row_of: Tensor, column_of: Tensor) -> None:
    """Moves each row on the path to its next column, from the end back to the start."""
    item, column = torch.arange(len(end), device=end.device), end
    while (going := column >= 0).any():
        item, column = item[going], column[going]
        row = came_from[item, column]
        left = column_of[item, row]
        row_of[item, column], column_of[item, row] = row, column
        column = left
