"""Windows and strays on a GPU. The parity tests in tests/kernels/ are too short to reach them."""

import pytest
import torch

from bayes_kernels._ops.attention.triton import layout
from tests.backends import Target
from tests.gpu_checks.far_field import Strays, Windows, cancelling, direct_tiles

pytestmark = pytest.mark.gpu
TRITON = Target("triton", "cuda")


class TestWindows(Windows):
    target = TRITON


class TestStrays(Strays):
    target = TRITON


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_sequence_gathers_its_strays_except_where_they_cancel(dtype, monkeypatch):
    direct, n = direct_tiles(monkeypatch), layout.GATHER_FROM + 6
    cancelling(n, spread=1e6, d=64, dtype=dtype).check(TRITON)
    assert direct(n) == [0]
