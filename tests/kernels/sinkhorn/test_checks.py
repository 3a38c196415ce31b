"""Bad arguments are refused, with their name and value."""

import math

import pytest
import torch

from bayes_kernels import gumbel_sinkhorn, sinkhorn

THREES = torch.tensor([3, 3])
SHARED = [
    ({"scores": [[1.0]]}, "scores is a list"),
    ({"scores": torch.eye(3).to_sparse()}, "scores is sparse"),
    ({"scores": torch.eye(3).long()}, "scores has dtype torch.int64"),
    ({"scores": torch.zeros(3)}, r"scores has shape \(3,\)"),
    ({"scores": torch.zeros(1, 1).expand(2**31, 1, 1)}, r"under 2\*\*31 matrices"),
    *(({"tau": tau}, f"tau is {tau!r}") for tau in (0, -1.0, math.nan, math.inf, "1", None)),
    ({"tau": torch.ones(2)}, r"tau has shape \(2,\)"),
    ({"tau": torch.tensor(1)}, "tau has dtype torch.int64"),
    ({"tau": torch.ones((), device="meta")}, "tau_tensor is on meta"),
    *(({"tau": torch.zeros(()), "backend": x}, "tau is 0.0") for x in ("cpu", "reference")),
    *(({"n_iters": count}, f"n_iters is {count}") for count in (0, -1, 2.5, True, 2**31)),
    ({"backend": "gpu"}, "backend is 'gpu'"),
    ({"scores": torch.eye(3).double(), "backend": "cpu"}, "does not support torch.float64"),
    ({"sizes": (3, THREES)}, r"sizes\[0\] is of type int; expected a tensor"),
    ({"sizes": torch.ones(2)}, "sizes has dtype torch.float32"),
    ({"sizes": torch.tensor([3])}, r"sizes has shape \(1,\); expected \(2,\)"),
    ({"sizes": torch.tensor([3, 3], device="meta")}, "sizes is on meta"),
    ({"sizes": torch.tensor([3, 4])}, r"sizes\[1\] is 4; expected 0 to 3"),
    ({"sizes": torch.tensor([-1, 3]), "backend": "reference"}, r"sizes\[0\] is -1"),
    ({"sizes": (THREES,) * 3}, "sizes is of type tuple; expected a tensor.* or .* a pair"),
    ({"sizes": (THREES, THREES[:1])}, r"sizes\[1\] has shape \(1,\)"),
    *(
        ({"sizes": (THREES, torch.tensor([4, 0])), "backend": x}, r"sizes\[1\]\[0\] is 4")
        for x in ("cpu", "reference")
    ),
    ({"scores": torch.zeros(2, 3, 2), "sizes": THREES}, r"sizes\[0\] is 3; expected 0 to 2"),
]
SINKHORN = [
    ({"row_sums": [1, 1, 1]}, "row_sums is a list"),
    ({"col_sums": torch.ones(3).bool()}, "col_sums has dtype torch.bool"),
    ({"row_sums": torch.ones(3, device="meta")}, "row_sums is on meta"),
    ({"row_sums": torch.ones(3, 1)}, r"row_sums has shape \(3, 1\); .* broadcasts to \(2, 3\)"),
    ({"col_sums": torch.ones(1, 2, 3)}, r"col_sums has shape \(1, 2, 3\)"),
    *(
        ({"col_sums": torch.tensor([[1, 1, 1], [1, 1, x]])}, rf"col_sums\[1, 2\] is {x}")
        for x in (-0.5, math.nan, math.inf)
    ),
    (
        {"row_sums": torch.ones(3), "col_sums": torch.tensor([[1], [1.001]])},
        r"row_sums\[1\] add up to 3 and col_sums\[1\] to 3.003; expected equal",
    ),
    *(({"tol": tol}, f"tol is {tol!r}") for tol in (-1, math.nan, math.inf, "1", True)),
]
GUMBEL = [
    *(({"n_samples": count}, f"n_samples is {count}") for count in (-1, 1.0)),
    *(({"noise_scale": x}, f"noise_scale is {x}") for x in (-1, math.nan, math.inf, None)),
    ({"generator": 0}, "generator is 0"),
    (
        {"scores": torch.eye(3, device="meta"), "generator": torch.Generator()},
        "generator is on cpu",
    ),
]


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [(sinkhorn, *case) for case in SHARED + SINKHORN]
    + [(gumbel_sinkhorn, *case) for case in SHARED + GUMBEL],
)
def test_refusals(op, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(**{"scores": torch.zeros(2, 3, 3)} | arguments)
