"""What only a GPU can show: waits, graphs, streams and devices. Parity is in tests/kernels/."""

import contextlib
import warnings

import pytest
import torch

from bayes_kernels import gumbel_sinkhorn, linear_assignment, permuted_attention, sinkhorn
from bayes_kernels.__main__ import main
from bayes_kernels._runtime import cards, cuda, tuning
from bayes_kernels._tools import tune
from bayes_kernels._tools.bench.graphs import graphed
from bayes_kernels._tools.parity.case import case
from bayesian_transformer import BayesianExpectationTransformerLayer
from tests.backends import Target
from tests.kernels.assignment.test_parity import COSTS
from tests.kernels.sinkhorn.cases import check_gumbel
from tests.kernels.sinkhorn.plans import check_plan, random_sums

gpu = pytest.mark.gpu


def training_step(device, learned=True):
    config = {"d_model": 64, "n_heads": 2, "use_learned_permutations": learned}
    layer = BayesianExpectationTransformerLayer(config).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    x = torch.randn(2, 80, 64, device=device)
    real = (torch.arange(80) < torch.tensor([[80], [50]])).to(device)

    def step():
        optimizer.zero_grad()
        out = layer(x, real, return_uncertainty=True)
        loss = out["hidden_states"][..., 0].mean() + out["uncertainty"]["total"].mean()
        (loss + sum(layer.get_auxiliary_losses().values())).backward()
        optimizer.step()
        return loss.detach()

    return step


def every_op(x):
    """Values and gradients that depend on x, (2, 2, 32, 32), and on nothing random."""
    x = x.detach().requires_grad_()
    positions = torch.arange(32, device=x.device).flip(0).unsqueeze(0)
    outputs = [
        sinkhorn(x),
        gumbel_sinkhorn(x, noise_scale=0, hard=True)[0],
        permuted_attention(x, x, x, positions, x[0, :, 0, :5]),
    ]
    grads = torch.autograd.grad(outputs, x, [x.detach()] * 3)
    return [*(out.detach() for out in outputs), *grads, linear_assignment(x, check=False)]


@contextlib.contextmanager
def no_waiting():
    """Any copy to the host, or other wait for the GPU, is an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("learned", [True, False])
def test_a_training_step_reads_no_value(learned):
    """This much runs anywhere: a meta tensor has no values for Python to read."""
    assert training_step("meta", learned)().is_meta


def test_every_op_is_repeatable_on_the_cpu():
    x = torch.randn(2, 2, 32, 32)
    torch.testing.assert_close(every_op(x), every_op(x.clone()), atol=0, rtol=0)


@gpu
def test_check_passes():
    assert main(["check", "--device", "cuda"]) == 0


@gpu
@pytest.mark.parametrize("learned", [True, False])
def test_a_training_step_copies_nothing_to_the_host(learned):
    step = training_step("cuda", learned)
    step()  # compiles
    with no_waiting():
        loss = step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            loss.cpu()
    assert loss.isfinite()


@gpu
def test_a_training_step_replays_as_a_graph():
    replay = graphed(training_step("cuda"), "cuda")
    losses = torch.stack([replay().clone() for _ in range(3)])
    assert losses.isfinite().all() and len(losses.unique()) == 3


@gpu
def test_a_graph_sees_new_inputs():
    x = torch.randn(2, 2, 32, 32, device="cuda")
    replay = graphed(lambda: every_op(x), "cuda")
    x.normal_()
    torch.testing.assert_close(replay(), every_op(x))


@gpu
@pytest.mark.parametrize("hard", [False, True])
def test_each_replay_draws_fresh_noise(hard):
    scores = torch.zeros(32, 32, device="cuda")
    replay = graphed(lambda: gumbel_sinkhorn(scores, hard=hard), "cuda")
    first = replay().clone()
    assert not torch.equal(first, replay())


@gpu
def test_a_side_stream_is_followed():
    source = torch.randn(2, 2, 32, 32, device="cuda")
    wanted, x = every_op(source), torch.zeros_like(source)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        every_op(x)  # fills this stream's memory pool: a new allocation could wait for the GPU
        torch.cuda._sleep(10**9)  # so that a kernel on any other stream would still see zeros
        actual = every_op(x.copy_(source))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, wanted)


@gpu
def test_a_device_other_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    x = torch.randn(2, 2, 32, 32, device="cuda:0")
    with torch.cuda.device(0):
        actual = every_op(x.to("cuda:1"))
        assert torch.cuda.current_device() == 0 and all(y.device.index == 1 for y in actual)
        torch.testing.assert_close(actual, every_op(x), check_device=False)


@gpu
def test_without_nvcc_nothing_warns_or_waits(monkeypatch):
    monkeypatch.setattr(cuda, "_load", lambda op: "nvcc was not found.")
    monkeypatch.setattr(cuda, "is_built", lambda op: False)
    scores = torch.randn(1, 1100, 1100, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        gumbel_sinkhorn(scores, hard=True)  # compiles
        with no_waiting():
            assert gumbel_sinkhorn(scores, hard=True).shape == (1, *scores.shape)


@gpu
def test_tuning_stores_winners_that_later_calls_use(monkeypatch, tmp_path):
    monkeypatch.setattr(cards, "path", lambda index: tmp_path / "card.json")
    job = case("matchings", (torch.float32,), tune._matchings, 8, 40)
    monkeypatch.setattr(tune, "_jobs", lambda *_: [job])
    assert main(["tune"]) == 0 and tuning.stored(tuning.Key("assignment", 64), 0)
    tuning.stored.cache_clear()


@gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("kind", ["gaussian", "tied"])
@pytest.mark.parametrize(
    "shape", [(70_000, 4, 4), (208, 300, 300), (5, 1024, 1024), (2, 1600, 1600)]
)
def test_large_batches_and_matrices_reach_the_cpu_kernels_cost(backend, kind, shape):
    cost = COSTS[kind](shape).float()
    found = linear_assignment(cost.cuda(), backend=backend).cpu(), linear_assignment(cost)
    assert (found[0].sort().values == torch.arange(shape[2])).all()
    torch.testing.assert_close(*(cost.double().gather(2, x[..., None]).sum(1) for x in found))


@gpu
@pytest.mark.parametrize(("count", "n"), [(70_000, 4), (3, 128), (3, 256), (1, 1030)])
def test_sinkhorn_at_the_edges_of_its_paths(count, n):
    check_gumbel(Target("triton", "cuda"), torch.randn(count, n, n), n_iters=5)


@gpu
@pytest.mark.parametrize("shape", [(128, 64), (255, 257), (4096, 4097), (4100, 4097)], ids=str)
def test_plans_at_the_edges_of_their_paths(shape):
    check_plan(Target("triton", "cuda"), torch.randn(1, *shape), random_sums(1, *shape), n_iters=2)


@gpu
def test_offsets_past_32_bits():
    stride = 2**31 + 5
    if torch.cuda.mem_get_info()[0] < 5 * stride:
        pytest.skip("it needs 11 GB of free GPU memory")
    memory = torch.empty(stride + 400, device="cuda")
    far = memory.as_strided((2, 20, 20), (stride, 20, 1)).normal_()
    for op in (sinkhorn, linear_assignment, lambda x: gumbel_sinkhorn(x, hard=True, noise_scale=0)):
        torch.testing.assert_close(op(far), op(far.contiguous()))
