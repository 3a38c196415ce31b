"""Ragged and gated matchings under the stand-in driver, on meta tensors, which have no values."""

import pytest
import torch

from bayes_kernels import linear_assignment
from benchmarks._counts import calls


@pytest.mark.parametrize(
    ("shape", "dtype", "tensors", "max_cost"),
    [
        ((1, 1, 1), torch.float64, 2, 1e300),  # Triton makes a size of 1 a constant
        ((8, 50, 900), torch.float32, 2, None),
        ((8, 20, 20), torch.float32, 1, 0.5),
    ],
)
def test_one_launch_and_no_wait(shape, dtype, tensors, max_cost):
    cost = torch.empty(shape, dtype=dtype, device="meta")
    size = torch.empty(shape[0], dtype=torch.int64, device="meta")
    options = {"sizes": (size, size) if tensors == 2 else size, "max_cost": max_cost}
    found = calls.launches(
        lambda: linear_assignment(cost, check=False, backend="triton", **options), 86
    )
    assert [x.name for x in found] == ["assignment"]
