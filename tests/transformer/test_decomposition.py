import math

import numpy as np
import pytest
import torch

from bayesian_transformer._common.decomposition import decompose_uncertainty

LOG2 = math.log(2)


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ([[1.0, 0.0], [0.0, 1.0]], {"total": LOG2, "epistemic": LOG2, "aleatoric": 0}),
        ([[0.5, 0.5], [0.5, 0.5]], {"total": LOG2, "epistemic": 0, "aleatoric": LOG2}),
        ([[1.0, 0.0], [1.0, 0.0]], {"total": 0, "epistemic": 0, "aleatoric": 0}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_extremes_have_exact_values_and_finite_gradients(passes, expected, dtype):
    probs = torch.tensor(passes, dtype=dtype, requires_grad=True)
    parts = decompose_uncertainty(probs)
    assert {name: part.item() for name, part in parts.items()} == pytest.approx(expected)
    sum(parts.values()).backward()
    assert probs.grad.isfinite().all()


@pytest.mark.parametrize("dim", [0, 1, -2, -3])
def test_epistemic_is_the_mean_divergence_from_the_mean(dim):
    probs = np.random.default_rng(0).dirichlet(np.ones(4), size=(3, 5))
    mean = probs.mean(dim, keepdims=True)
    parts = decompose_uncertainty(torch.from_numpy(probs), dim)
    divergence = (probs * np.log(probs / mean)).mean(dim).sum(-1)
    np.testing.assert_allclose(parts["epistemic"], divergence)
    np.testing.assert_allclose(parts["total"], parts["aleatoric"].numpy() + divergence)
    np.testing.assert_allclose(parts["aleatoric"], -(probs * np.log(probs)).mean(dim).sum(-1))


def test_equal_passes_have_no_epistemic_part():
    probs = torch.randn(200, 1, 7, generator=torch.Generator().manual_seed(0)).softmax(-1)
    assert (decompose_uncertainty(probs)["epistemic"] == 0).all()
    epistemic = decompose_uncertainty(probs.expand(-1, 5, -1))["epistemic"]
    assert 0 <= epistemic.min() <= epistemic.max() < 1e-6


@pytest.mark.parametrize(("shape", "dim"), [((3,), -2), ((2, 3), -1), ((2, 3), 2), ((0, 3), 0)])
def test_refuses_a_missing_pass_axis(shape, dim):
    with pytest.raises(ValueError, match="probs"):
        decompose_uncertainty(torch.ones(shape), dim)
