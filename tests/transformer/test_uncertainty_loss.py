import math

import pytest
import torch
from torch import nn

from bayesian_transformer import BayesianExpectationTransformerLayer, uncertainty_loss
from bayesian_transformer.calibration import error_auroc
from tests.transformer.test_layer import lengths_mask, make_layer

pytest.importorskip("sklearn")


def parts(estimate):
    return {"epistemic": torch.full_like(estimate, 5.0), "aleatoric": estimate}


def test_it_is_least_at_the_mean_loss():
    losses, level = torch.tensor([0.0, 0.3, 1.5]), torch.tensor(0.6, requires_grad=True)
    uncertainty_loss(parts(level.expand(3)), losses=losses).backward()
    assert level.grad.abs() < 1e-5
    each = uncertainty_loss(parts(torch.tensor([0.3, 0.3, 0.3])), losses=losses, reduction="none")
    assert each[0] > 0.1 and each[1].abs() < 1e-6 and each[2] > 0.1


def test_the_target_of_logits_is_their_entropy_and_only_the_head_learns():
    logits = torch.tensor([[0.0, 0.0], [1e4, -torch.inf]], requires_grad=True)
    uncertainty = {key: torch.rand(2, requires_grad=True) for key in ("epistemic", "aleatoric")}
    loss = uncertainty_loss(uncertainty, logits)
    entropy = torch.tensor([2.0, 1.0]).log()
    torch.testing.assert_close(loss, uncertainty_loss(uncertainty, losses=entropy))
    loss.backward()
    assert logits.grad is None and uncertainty["epistemic"].grad is None
    assert uncertainty["aleatoric"].grad.all()


def test_it_teaches_a_layer_which_samples_are_noisy():
    config = {"d_model": 16, "n_heads": 2, "use_learned_permutations": False}
    layer, head = BayesianExpectationTransformerLayer(config), nn.Linear(16, 1)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], 1e-2)
    noisy = torch.arange(32) % 2 == 0
    for _ in range(60):
        x = torch.randn(32, 6, 16) + (noisy[:, None, None].float() - 0.5) * torch.linspace(
            -1, 1, 16
        )
        out = layer(x, return_uncertainty=True)
        losses = (head(out["hidden_states"].mean(1))[:, 0] - noisy * torch.randn(32)).square()
        optimizer.zero_grad()
        (losses.mean() + 0.05 * uncertainty_loss(out["uncertainty"], losses=losses)).backward()
        optimizer.step()
    found = layer.eval()(x, return_uncertainty=True)["uncertainty"]
    assert found["aleatoric"][noisy].mean() > 3 * found["aleatoric"][~noisy].mean()
    assert error_auroc(found["total"], noisy) > max(0.9, error_auroc(found["epistemic"], noisy))
    shifted = x + 4 * torch.randn(32, 1, 16)  # one shift alone may happen to look usual
    strange = layer(shifted, return_uncertainty=True)["uncertainty"]["total"]
    assert error_auroc(torch.cat([found["total"], strange]), torch.arange(64) >= 32) > 0.8


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3])
def test_the_estimate_has_no_floor(scale):
    layer = make_layer(permutation_spread=math.inf)
    optimizer, x = torch.optim.Adam(layer.statistics.parameters(), 0.1), torch.randn(4, 6, 32)
    for _ in range(60):
        out = layer(x, return_uncertainty=True)
        optimizer.zero_grad()
        uncertainty_loss(out, losses=torch.full((4,), scale)).backward()
        optimizer.step()
    estimate = out["aleatoric_uncertainty"].mean().item()
    assert estimate < 0.1 * out["spread"].min() if scale < 1 else estimate > min(scale, 20) / 2


def test_losses_by_token_teach_which_tokens_are_noisy_and_skip_padding():
    layer, real = make_layer(False, dropout=0.0), lengths_mask(10, *[10, 6] * 8)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for _ in range(40):
        x = torch.randn(16, 10, 32)
        noisy = x[..., 0] > 0
        losses = torch.where(noisy, 2.0, 0.1).masked_fill(~real, math.nan)
        out = layer(x, real, return_uncertainty=True)
        optimizer.zero_grad()
        uncertainty_loss(out, losses=losses).backward()
        optimizer.step()
    assert error_auroc(out["token_aleatoric"][real], noisy[real]) > 0.9
    assert error_auroc(out["token_uncertainty"][real], noisy[real]) > 0.75
    assert out["aleatoric_uncertainty"].mean().item() == pytest.approx(1.05, abs=0.2)
    logits = torch.randn(16, 10, 3)
    each = uncertainty_loss(out, logits, reduction="none")
    assert each[real].all() and not each[~real].any()
    torch.testing.assert_close(uncertainty_loss(out, logits), each[real].mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "got neither"),
        ({"logits": torch.ones(2, 2), "losses": torch.ones(2)}, "got both"),
        ({"logits": torch.ones(2, 1)}, r"logits has shape \(2, 1\)"),
        ({"losses": torch.tensor(1.0)}, r"losses has shape \(\)"),
        ({"losses": torch.ones(3)}, r"losses has shape \(3,\)"),
        ({"losses": torch.ones(2, 5)}, "pass out itself"),
        ({"losses": -torch.ones(2)}, "losses holds -1"),
        ({"reduction": "sum"}, "reduction is 'sum'"),
        ({"uncertainty": torch.ones(2)}, "uncertainty is a Tensor"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        uncertainty_loss(**{"uncertainty": parts(torch.ones(2))} | arguments)
