"""The whole layer on the Triton kernels, in the strict interpreter."""

import pytest

from tests.backends import Target
from tests.transformer.whole_layer import CASES, check_layer


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_equal_the_reference(case):
    check_layer(Target("triton"), case, n=11)
