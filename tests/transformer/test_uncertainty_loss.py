import pytest
import torch
from torch import nn

from bayesian_transformer import BayesianExpectationTransformerLayer, uncertainty_loss


def parts(total):
    return {"epistemic": torch.full_like(total, 0.1), "aleatoric": total - 0.1}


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
        x = torch.randn(32, 6, 16) + noisy[:, None, None] * torch.linspace(-1, 1, 16)
        out = layer(x, return_uncertainty=True)
        losses = (head(out["hidden_states"].mean(1))[:, 0] - noisy * torch.randn(32)).square()
        optimizer.zero_grad()
        (losses.mean() + 0.05 * uncertainty_loss(out["uncertainty"], losses=losses)).backward()
        optimizer.step()
    total = layer.eval()(x, return_uncertainty=True)["uncertainty"]["total"]
    assert total[noisy].mean() > 3 * total[~noisy].mean()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "got neither"),
        ({"logits": torch.ones(2, 2), "losses": torch.ones(2)}, "got both"),
        ({"logits": torch.ones(2, 1)}, r"logits has shape \(2, 1\)"),
        ({"losses": torch.tensor(1.0)}, r"losses has shape \(\)"),
        ({"losses": -torch.ones(2)}, "losses holds -1"),
        ({"reduction": "sum"}, "reduction is 'sum'"),
        ({"uncertainty": torch.ones(2)}, "uncertainty is a Tensor"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        uncertainty_loss(**{"uncertainty": parts(torch.ones(2))} | arguments)
