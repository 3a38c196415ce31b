"""The shared far field on a GPU. The parity tests in tests/kernels/ are too short to reach it."""

import pytest
import torch

from bayes_kernels._ops.attention.triton import layout
from tests.backends import Target
from tests.gpu_checks.far_field import FarField, cancelling, collect_flags

pytestmark = pytest.mark.gpu
TRITON = Target("triton", "cuda")


class TestFarField(FarField):
    target = TRITON


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_sequence_gathers_its_strays_except_where_they_cancel(dtype, monkeypatch):
    direct = collect_flags(monkeypatch)
    cancelling(layout.SHARE_FROM + 6, spread=1e6, d=64, dtype=dtype).check(TRITON)
    assert direct[0].nonzero().tolist() == [[0, 0, 1, 0]]
