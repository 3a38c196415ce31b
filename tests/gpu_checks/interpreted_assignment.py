"""Ragged and gated matchings in the strict interpreter: a choice of their own tests' cases."""

import math

import pytest
import torch

from bayes_kernels._runtime import sizes
from tests.backends import Target
from tests.kernels.assignment import test_gate as gate
from tests.kernels.assignment import test_ragged as ragged
from tests.kernels.assignment.oracle import random_sizes
from tests.kernels.assignment.test_parity import COSTS

TRITON = Target("triton")


@pytest.mark.parametrize(("shape", "kind"), [((5, 6, 7), "gaussian"), ((4, 35, 4), "tied")])
def test_ragged_matchings(shape, kind):
    cost = COSTS[kind](shape).float()
    ragged.assert_blocks_are_solved(TRITON, cost, *random_sizes(*shape), maximize=kind == "tied")


def test_square_blocks_and_clamped_sizes(monkeypatch):
    ragged.test_one_tensor_gives_squares(TRITON, (9, 5))
    monkeypatch.setattr(sizes, "check_values", lambda *arguments: None)  # as for a GPU's tensors
    ragged.assert_sizes_are_clamped(TRITON, (6, 4))


def test_a_fault_inside_a_block():
    ragged.test_only_a_fault_inside_a_block_is_named(TRITON, math.nan, "holds nan", (4, 3))


@pytest.mark.parametrize(("kind", "dtype"), [("rank_one", torch.float64), ("tied", torch.float32)])
def test_gated_matchings(kind, dtype):
    gate.test_reaches_scipys_cost(TRITON, kind, dtype, [(4, 7, 7)])


@pytest.mark.parametrize("max_cost", [1e30, math.inf])
def test_a_huge_gate(max_cost):
    gate.test_a_huge_gate_rounds_nothing_away(TRITON, max_cost, torch.float32, 3)


def test_the_edges_of_the_gate():
    gate.test_one_good_pair_may_beat_two_poor_ones(TRITON)
    gate.test_a_pair_at_the_gate_is_left_out(TRITON, 0.7, -1, torch.float32)
    gate.test_a_pair_at_the_gate_is_left_out(TRITON, 0.0, 1, torch.float64)
    gate.test_a_bad_cost_is_named_but_no_pairs_is_no_fault(TRITON, -math.inf, (5, 3))
