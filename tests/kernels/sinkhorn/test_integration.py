"""The ops under PyTorch's machinery: strides, threads, compile, export, torch.func and autocast."""

import functools
import mmap

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bayes_kernels import gumbel_sinkhorn, linear_assignment, sinkhorn
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import on, opcheck
from tests.kernels.sinkhorn import oracle
from tests.kernels.sinkhorn.cases import check_tau_as_a_tensor, value_and_gradient

each_backend = on("sinkhorn", every_isa=False)


def seeded(function):
    def call(*args):
        torch.manual_seed(1)
        return function(*args)

    return call


def assert_same_bits(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


class AllThree(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.options = {"n_iters": 2, "backend": backend}

    def forward(self, scores, sizes, tau=0.5):
        soft = sinkhorn(scores, sizes=sizes, tau=tau, **self.options)
        hard = gumbel_sinkhorn(scores, n_samples=2, hard=True, tau=tau, **self.options)
        return soft + hard + linear_assignment(scores, maximize=True, check=False).unsqueeze(-1)


VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch_last": lambda x: x.movedim(-3, -1).contiguous().movedim(-1, -3),
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "expanded": lambda x: x[..., :1, :1, :].expand(x.shape),
}


@each_backend
@pytest.mark.parametrize("n", [6, 19])
@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view, n):
    scores, grad_out = (
        VIEWS[view](torch.randn(*batch, n, n, device=target.device)) for batch in ((3,), (2, 3))
    )
    sizes = torch.tensor([n, 0, 2, 0, n - 1], device=target.device)[::2]
    model = AllThree(target.backend)
    strided = value_and_gradient(seeded(lambda x: model(x, sizes)), scores, grad_out)
    dense = value_and_gradient(
        seeded(lambda x: model(x, sizes.contiguous())), scores.contiguous(), grad_out.contiguous()
    )
    torch.testing.assert_close(strided, dense)


@pytest.mark.parametrize("n", [4, 20])
def test_offsets_past_32_bits(n):
    stride = 2**31 + 5
    try:
        memory = mmap.mmap(-1, 4 * (stride + n * n))  # only the pages in use become real
    except OSError:
        pytest.skip("cannot reserve 9 GB of address space")
    far = torch.frombuffer(memory, dtype=torch.float32).as_strided((2, n, n), (stride, n, 1))
    near = far.copy_(torch.randn(2, n, n)).contiguous()
    results = (value_and_gradient(sinkhorn, x, x) for x in (far, near))
    assert_same_bits(*results)
    assert torch.equal(linear_assignment(far), linear_assignment(near))


def test_seventy_thousand_small_matrices():
    scores = torch.randn(70_000, 4, 4)
    last = oracle.sinkhorn(scores[-100:].double(), n_iters=3).float()
    torch.testing.assert_close(sinkhorn(scores, n_iters=3)[-100:], last)
    hard = gumbel_sinkhorn(scores, hard=True, noise_scale=0)[0]
    assert torch.equal(hard.argmax(-1), linear_assignment(scores, maximize=True))


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("shape", [(300, 4, 4), (5, 70, 70), (1, 270, 270)], ids=str)
def test_every_thread_count_gives_the_same_bits(shape, hard):
    scores, grad_out = 10 * torch.randn(shape), torch.randn(3, *shape)
    options = {"n_samples": 3, "tau": 0.05, "hard": hard, "backend": "cpu"}
    results = []
    for threads in (1, 2, 5):
        with thread_count(threads):
            sample = seeded(functools.partial(gumbel_sinkhorn, **options))
            results.append(value_and_gradient(sample, scores, grad_out))
        assert_same_bits(results[0], results[-1])


def test_a_result_does_not_depend_on_the_rest_of_the_batch():
    scores = torch.randn(16, 8, 8) * torch.tensor([1, 1000]).repeat(8)[:, None, None]
    alone = torch.stack([sinkhorn(x, n_iters=60, backend="cpu") for x in scores])
    assert torch.equal(sinkhorn(scores, n_iters=60, backend="cpu"), alone)


@each_backend
@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3, 3), (2, 0, 0), (0, 0)])
def test_empty(target, shape):
    scores = torch.zeros(shape, device=target.device)
    sizes = torch.zeros(shape[:-2], dtype=torch.int32, device=target.device)
    model = AllThree(target.backend)
    out, grad = value_and_gradient(lambda x: model(x, sizes), scores, torch.zeros(2, *shape))
    assert out.shape == (2, *shape) and grad.shape == shape


@each_backend
def test_no_samples(target):
    sample = functools.partial(gumbel_sinkhorn, n_samples=0, backend=target.backend)
    scores = torch.randn(3, 3, device=target.device)
    out, grad = value_and_gradient(sample, scores, torch.zeros(0, 3, 3))
    assert out.shape == (0, 3, 3) and not grad.any()


@pytest.mark.slow
@each_backend
def test_compile_at_two_sizes_and_temperatures(target):
    torch.compiler.reset()
    model = AllThree(target.backend)
    dynamic = False if target.backend == "reference" else None  # symbolic Philox is slow to trace
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for n, tau in ((5, 1.0), (18, 0.5)):
        scores = torch.randn(2, n, n, device=target.device)
        sizes, grad_out = torch.tensor([n, 3], device=target.device), torch.randn(2, 2, n, n)
        calls = (seeded(functools.partial(f, sizes=sizes, tau=tau)) for f in (compiled, model))
        torch.testing.assert_close(*(value_and_gradient(f, scores, grad_out) for f in calls))


@pytest.mark.slow
@each_backend
def test_export(target):
    model = AllThree(target.backend)
    inputs = torch.randn(2, 5, 5, device=target.device), torch.tensor([5, 3], device=target.device)
    exported = torch.export.export(model, inputs).module()
    fresh = torch.randn_like(inputs[0]), inputs[1] - 1
    torch.testing.assert_close(seeded(exported)(*fresh), seeded(model)(*fresh))


def test_one_export_serves_sizes_that_keep_vectors_and_sizes_that_do_not():
    class Soft(torch.nn.Module):
        def forward(self, scores):
            return sinkhorn(scores, n_iters=3, backend="cpu")

    n = torch.export.Dim("n", min=2, max=100)
    exported = torch.export.export(Soft(), (torch.randn(2, 5, 5),), dynamic_shapes=[{1: n, 2: n}])
    for scores in (torch.randn(2, 7, 7), torch.randn(2, 40, 40)):
        results = (value_and_gradient(f, scores, scores) for f in (exported.module(), Soft()))
        assert_same_bits(*results)


@each_backend
def test_func_transforms(target):
    scores = torch.randn(3, 4, 4, device=target.device)
    soft = functools.partial(sinkhorn, n_iters=3, backend=target.backend)
    exact = functools.partial(oracle.sinkhorn, n_iters=3)
    for transform in (
        torch.func.vmap,
        torch.func.jacrev,
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).square().sum())),
        lambda f: torch.func.grad(lambda x: torch.func.vmap(f)(x).square().sum()),
    ):
        torch.testing.assert_close(transform(soft)(scores), transform(exact)(scores))


@each_backend
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness_flag(target, randomness):
    sample = functools.partial(gumbel_sinkhorn, hard=True, n_iters=1, backend=target.backend)
    out = torch.func.vmap(sample, randomness=randomness)(torch.zeros(2, 9, 9, device=target.device))
    assert torch.equal(out[0], out[1]) == (randomness == "same")


def test_forward_mode_goes_to_the_reference():
    scores = torch.randn(4, 4)
    actual, wanted = (torch.func.jacfwd(f)(scores) for f in (sinkhorn, oracle.sinkhorn))
    torch.testing.assert_close(actual, wanted)


@each_backend
def test_a_second_derivative_is_right_or_refused(target):
    def second(function):
        scores = torch.arange(9.0, device=target.device).sin().view(3, 3).requires_grad_()
        (first,) = torch.autograd.grad(function(scores)[0, 0], scores, create_graph=True)
        return torch.autograd.grad(first[1, 1], scores)

    ours = functools.partial(sinkhorn, backend=target.backend)
    if target.backend == "reference":
        torch.testing.assert_close(second(ours), second(oracle.sinkhorn))
    else:
        with pytest.raises(RuntimeError, match="second derivatives, use backend='reference'"):
            second(ours)


@each_backend
@pytest.mark.parametrize("wrapper", ["autocast", "checkpoint"])
def test_autocast_and_checkpointing_change_nothing(target, wrapper):
    scores, grad_out = torch.randn(6, 6, device=target.device), torch.randn(1, 6, 6)
    sample = functools.partial(gumbel_sinkhorn, backend=target.backend)
    wrapped = {
        "autocast": torch.autocast(target.device, torch.bfloat16)(sample),
        "checkpoint": functools.partial(checkpoint, sample, use_reentrant=False),
    }[wrapper]
    assert_same_bits(*(value_and_gradient(seeded(f), scores, grad_out) for f in (wrapped, sample)))


@on("sinkhorn", every_isa=False, reference=False)
def test_only_the_scores_and_vectors_are_kept_for_backward(target):
    scores, kept = torch.randn(64, 64, device=target.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        gumbel_sinkhorn(scores, n_samples=3, n_iters=2, backend=target.backend)
    assert scores.numel() <= sum(kept) < 2 * scores.numel()


@on("sinkhorn", every_isa=False, reference=False)
@pytest.mark.parametrize("hard", [False, True])
def test_opcheck(target, hard):
    scores = torch.randn(2, 25, 25, device=target.device, requires_grad=True)
    pair = torch.tensor([5, 3], device=target.device)
    key = pair if hard else None
    tau = torch.tensor(0.7, device=target.device) if hard else None
    tensors = scores, None, None, pair, None, key, tau
    options = 1 + hard, 0.5, 3, float(hard), hard, False, None, False
    opcheck("sinkhorn", target.backend, *tensors, *options)


def test_float64_and_meta_tensors_go_to_the_reference():
    scores = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(sinkhorn(scores), oracle.sinkhorn(scores), atol=1e-14, rtol=0)
    assert torch.autograd.gradcheck(seeded(functools.partial(gumbel_sinkhorn, n_iters=2)), scores)
    assert gumbel_sinkhorn(scores.to("meta"), hard=True, n_iters=1).shape == (1, 3, 3)


@on("sinkhorn", every_isa=False)
@pytest.mark.parametrize("n", [5, 140])
def test_tau_may_be_a_tensor(target, n):
    check_tau_as_a_tensor(target, n)


def test_a_learned_tau_gets_its_gradient_or_is_refused_by_name():
    scores, tau = torch.randn(4, 4), torch.tensor(0.7, requires_grad=True)
    scores[0, 1] = -torch.inf
    assert torch.autograd.gradcheck(lambda t: sinkhorn(scores.double(), tau=t), tau.double())
    assert torch.autograd.grad(sinkhorn(scores, tau=tau)[0, 0], tau)[0] != 0
    with pytest.raises(ValueError, match="a tau that requires a gradient"):
        sinkhorn(scores, tau=tau, backend="cpu")


def test_export_with_sizes_and_any_number_of_matrices():
    class Ragged(torch.nn.Module):
        def forward(self, scores, sizes):
            return sinkhorn(scores, sizes=sizes)

    count, scores, sizes = (
        {0: torch.export.Dim("count", max=99)},
        torch.randn(4, 5, 5),
        torch.arange(4),
    )
    example = (scores[:3].clone(), sizes[:3].clone())
    program = torch.export.export(Ragged(), example, dynamic_shapes=(count, count))
    torch.testing.assert_close(program.module()(scores, sizes), sinkhorn(scores, sizes=sizes))
