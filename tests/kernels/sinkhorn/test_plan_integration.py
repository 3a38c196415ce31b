"""Plans with given sums against POT, and under PyTorch's machinery."""

import functools

import pytest
import torch

from bayes_kernels import sinkhorn
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import on, opcheck
from tests.kernels.sinkhorn.plans import by_oracle, plan_and_gradients, random_sums

each_backend = on("sinkhorn", every_isa=False)


@each_backend
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # POT's, at log(0)
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (30, 45), (65536, 64), (64, 65536)], ids=str)
def test_pot_agrees(target, shape):
    ot = pytest.importorskip("ot")
    large = max(shape) > 100
    if large and target.backend == "reference":
        shape = tuple(min(n, 3000) for n in shape)
    cost, (a, b) = torch.rand(shape), (x[0] for x in random_sums(1, *shape, zeros=0.2))
    # POT scales columns first, so it is given the transpose.
    arrays = (x.double().numpy() for x in (b, a, cost.T))
    n_iters = 2 if large else 10
    wanted = torch.from_numpy(ot.bregman.sinkhorn_log(*arrays, 0.02, n_iters, stopThr=0)).T
    cost, a, b = (x.to(target.device) for x in (cost, a, b))
    options = {"tau": 0.02, "n_iters": n_iters, "backend": target.backend}
    plan = sinkhorn(-cost, row_sums=a, col_sums=b, **options)
    torch.testing.assert_close(plan.cpu().double(), wanted, rtol=1e-4, atol=1e-25)


@each_backend
def test_a_converged_plan_is_that_of_pot(target):
    ot = pytest.importorskip("ot")
    cost, (a, b) = torch.rand(40, 25), (x[0] for x in random_sums(1, 40, 25))
    wanted = ot.sinkhorn(*(x.double().numpy() for x in (a, b, cost)), 0.05, stopThr=1e-7)
    cost, a, b = (x.to(target.device) for x in (cost, a, b))
    options = {"tau": 0.05, "n_iters": 1000, "tol": 1e-7, "backend": target.backend}
    plan, error = sinkhorn(-cost, row_sums=a, col_sums=b, return_error=True, **options)
    assert error <= 1e-7
    torch.testing.assert_close(plan.cpu().double(), torch.from_numpy(wanted), rtol=0, atol=1e-6)


class Everything(torch.nn.Module):
    def __init__(self, backend, n_iters=3):
        super().__init__()
        self.options = {"n_iters": n_iters, "tol": 1e-3, "log": True, "backend": backend}

    def forward(self, scores, a, b=None, sizes=None):
        given = {"row_sums": a, "col_sums": b, "sizes": sizes}
        logs, error = sinkhorn(scores, **given, return_error=True, **self.options)
        return logs.exp() + error[..., None, None]


def inputs_on(device, count, r, c):
    return [x.to(device) for x in (torch.randn(count, r, c), *random_sums(count, r, c))]


@each_backend
def test_sums_with_strides_and_other_dtypes(target):
    scores, a, b = inputs_on(target.device, 3, 9, 20)
    model, upstream = Everything(target.backend), torch.randn(3, 9, 20)
    odd = scores, a.T.contiguous().T.double(), b[0].repeat_interleave(2)[::2]
    actual = plan_and_gradients(model, odd, upstream)
    out, grad, grad_a, grad_b = plan_and_gradients(model, (scores, a, b[:1].repeat(3, 1)), upstream)
    torch.testing.assert_close(actual, [out, grad, grad_a.double(), grad_b.sum(0)])


def test_sums_in_half_precision_may_differ_by_their_rounding():
    third = torch.full((3,), 1 / 3, dtype=torch.bfloat16)
    plan = sinkhorn(torch.zeros(3, 1), row_sums=third, col_sums=torch.ones(1))
    torch.testing.assert_close(plan, torch.full((3, 1), 1 / 3))


@each_backend
def test_a_masked_sum_in_fp16_has_a_finite_gradient(target):
    scores = torch.tensor([[-30.0, 0], [0, 0], [-31, 0]], device=target.device)
    weights = torch.ones(3, device=target.device).half().requires_grad_()
    sums = weights * torch.tensor([1, 0, 1], device=target.device)
    plan = sinkhorn(scores, row_sums=sums, n_iters=1, backend=target.backend)
    of_sums, of_weights = torch.autograd.grad(plan[0, 0], (sums, weights))
    assert of_sums[1] == -65504 and of_weights.isfinite().all()


@each_backend
def test_the_plan_may_be_edited_in_place(target):
    scores = torch.randn(3, 4, device=target.device, requires_grad=True)
    plans = (sinkhorn(scores, backend=target.backend) for _ in range(2))
    grads = [torch.autograd.grad(x[0, 0], scores) for x in (next(plans).mul_(2), 2 * next(plans))]
    torch.testing.assert_close(*grads)


@each_backend
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone(target, wanted):
    inputs, upstream = inputs_on(target.device, 2, 9, 20), torch.randn(2, 9, 20)
    model = Everything(target.backend)
    expected = plan_and_gradients(model, inputs, upstream)[1 + wanted]
    inputs[wanted].requires_grad_()
    out = model(*inputs)
    (grad,) = torch.autograd.grad(out, inputs[wanted], upstream.to(out))
    torch.testing.assert_close(grad, expected)


@pytest.mark.parametrize("smallest", [1e-3, 1e-30], ids=["vectors", "logarithms"])
@pytest.mark.parametrize("shape", [(40, 5, 7), (3, 300, 260)], ids=str)
def test_every_thread_count_gives_the_same_bits(shape, smallest):
    scores, a, _ = inputs_on("cpu", *shape)
    a[::2, 0], upstream, results = smallest, torch.randn(shape), []
    for threads in (1, 2, 5):
        with thread_count(threads):
            results.append(plan_and_gradients(Everything("cpu", 12), (30 * scores, a), upstream))
        assert all(map(torch.equal, results[0], results[-1]))


@pytest.mark.parametrize("smallest", [1e-3, 1e-30], ids=["vectors", "logarithms"])
def test_scratch_follows_the_iterations_that_ran(smallest):
    scores, a = torch.randn(40_000, 3, requires_grad=True), torch.ones(40_000)
    a[0] = smallest
    plan = sinkhorn(scores, row_sums=a, n_iters=2**20, tol=1e-3, backend="cpu")
    assert torch.autograd.grad(plan[1, 1], scores)[0].isfinite().all()


@on("sinkhorn", every_isa=False, reference=False)
@pytest.mark.parametrize("tol", [None, 1e-4])
def test_only_inputs_and_vectors_are_kept_for_backward(target, tol):
    (scores, a, b), kept = inputs_on(target.device, 1, 90, 200), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        options = {"log": True, "tol": tol, "n_iters": 15, "backend": target.backend}
        sinkhorn(scores.requires_grad_(), row_sums=a, col_sums=b, **options)
    assert scores.numel() <= sum(kept) < 1.3 * scores.numel()


@on("sinkhorn", every_isa=False, reference=False)
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_opcheck(target, tol):
    inputs = [x.requires_grad_() for x in inputs_on(target.device, 2, 25, 30)]
    options = 1, 0.5, 3, 0.0, False, True, tol, True
    opcheck("sinkhorn", target.backend, *inputs, *[None] * 4, *options)


@pytest.mark.slow
@each_backend
def test_compile_and_export_at_two_shapes(target):
    torch.compiler.reset()
    model = Everything(target.backend, n_iters=2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for r, c in ((5, 7), (30, 18)):
        scores, a, _ = inputs_on(target.device, 2, r, c)
        sizes = tuple(torch.tensor(x, device=target.device) for x in ([r, 3], [4, c]))
        upstream = torch.randn(2, r, c)
        calls = (functools.partial(f, sizes=sizes) for f in (compiled, model))
        torch.testing.assert_close(*(plan_and_gradients(f, (scores, a), upstream) for f in calls))
    exported = torch.export.export(model, (scores, a, None, sizes)).module()
    torch.testing.assert_close(exported(-scores, a, None, sizes), model(-scores, a, None, sizes))
    for function in (compiled, exported) if target.device == "cpu" else ():
        with pytest.raises(ValueError, match=r"row_sums\[0, 0\] is -"):
            function(scores, -a, None, sizes)


@each_backend
def test_func_transforms(target):
    inputs, model = inputs_on(target.device, 3, 4, 6), Everything(target.backend)
    torch.testing.assert_close(torch.func.vmap(model)(*inputs), model(*inputs))

    def ours(x, a, b):
        return sinkhorn(x, row_sums=a, col_sums=b, n_iters=3, backend=target.backend)

    exact = functools.partial(by_oracle, n_iters=3)
    torch.testing.assert_close(*(torch.func.jacrev(f, (0, 1, 2))(*inputs) for f in (ours, exact)))


def test_float64_goes_to_the_reference_with_second_derivatives():
    scores, a, _ = (x.double().requires_grad_() for x in inputs_on("cpu", 1, 3, 4))

    def logs(x, a):
        return sinkhorn(x, row_sums=a, log=True, n_iters=2)

    assert torch.autograd.gradcheck(logs, (scores, a), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(logs, (scores, a))
