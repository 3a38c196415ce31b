"""One layer for every device: its results on each backend, and the calls that it makes."""

import contextlib
import re

import pytest
import torch

from bayesian_transformer import BayesianEncoderLayer, record_uncertainty
from tests.backends import on
from tests.calls import calls
from tests.processes import ROOT
from tests.transformer.test_layer import both_kinds, lengths_mask, make_layer, used
from tests.transformer.whole_layer import CASES, check_layer


@on("permuted_attention", reference=False)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients_equal_the_reference(target, case, dtype):
    check_layer(target, case, n=37, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("n", [37, 1100])
def test_a_gpu_gives_the_results_of_the_cpu(learned, n):
    layer, x, mask = used(make_layer(learned)), torch.randn(3, n, 32), lengths_mask(n, n, 20, 0)
    found = []
    for device in ("cpu", "cuda"):
        tokens = x.to(device).requires_grad_()
        out = layer.to(device).eval()(tokens, mask.to(device), return_uncertainty=True)
        loss = out["hidden_states"].sin().mean() + out["aleatoric_uncertainty"].mean()
        found.append(
            [out, torch.autograd.grad(loss, [tokens, layer.self_attn.averaging.position_bias])]
        )
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3, check_device=False)


@both_kinds
@pytest.mark.parametrize("drop_in", [False, True], ids=["dict", "drop-in"])
@pytest.mark.parametrize(
    ("training", "scored", "budget"),
    [(False, False, 15), (False, True, 25), (True, False, 40)],
    ids=["inference", "uncertainty", "training"],
)
def test_a_padded_batch_stays_within_its_budget_of_calls(
    monkeypatch, learned, drop_in, training, scored, budget
):
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", "cpu")  # or inference would be one call
    x, real = torch.randn(4, 40, 32, requires_grad=training), lengths_mask(40, 40, 9, 20, 1)
    if drop_in:  # with the float mask that nn.TransformerEncoder hands down
        layer = BayesianEncoderLayer(32, 4, 64, batch_first=True, use_learned_permutations=learned)
        masks = (None, real.float().log())
    else:
        layer, masks = make_layer(learned), (real, scored)
    upstream = torch.ones_like(x)

    def step():
        with record_uncertainty(layer) if drop_in and scored else contextlib.nullcontext():
            out = layer.train(training)(x, *masks)
        if training:
            (out if drop_in else out["hidden_states"]).backward(upstream)

    with torch.set_grad_enabled(training):
        made = calls(step)
    assert "bayes_kernels_cpu::permuted_attention" in made
    assert len(made) <= budget, made


def test_model_code_asks_about_no_device_and_no_tracing():
    """Ops know those. Checks of users' values, commands and benchmarks are the exceptions."""
    asks = re.compile(r"\.is_(cpu|cuda|mps|xpu)\b|device\.type|is_compiling|is_exporting|autocast")
    package = ROOT / "python" / "bayesian_transformer"
    found = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if asks.search(path.read_text("utf-8"))
    }
    allowed = {"_common/validate.py", "_workflow/processes.py"}
    assert {name for name in found if not name.startswith("_tools/")} == allowed
