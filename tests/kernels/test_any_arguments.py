"""Each registered op, called directly with tensors that do not match: right, or refused."""

import random

import pytest
import torch

from bayes_kernels._runtime import backends
from tests.kernels.test_registration import each_op, samples

DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.complex64)
DTYPES += (torch.bfloat16, torch.float16, torch.float32, torch.float64)
REFUSALS = (TypeError, ValueError)


def restrided(x, rng):
    """The same values, with gaps and in another order in memory."""
    axes = rng.sample(range(x.dim()), x.dim())
    spaced = torch.stack([x.permute(axes)] * 2, dim=-1)[..., 1]
    return spaced.permute([axes.index(axis) for axis in range(x.dim())])


def resized(x, rng):
    x, axis = x.reshape(x.shape or 1), rng.randrange(max(x.dim(), 1))
    size = rng.choice([0, 1, x.shape[axis] + 1, 40])
    return x.index_select(axis, torch.arange(size) % x.shape[axis]) if x.shape[axis] else x


def negated_view(x, _):
    """Its memory holds the opposite of its values."""
    return torch.complex(x, -x).conj().imag if x.dtype == torch.float32 else x


CHANGES = (
    lambda x, rng: x.to(rng.choice(DTYPES)),
    lambda x, _: x.to("meta"),
    lambda x, _: x[None],
    lambda x, _: x[0] if x.dim() and len(x) else x,
    lambda x, _: x[:1].expand_as(x) if x.dim() else x,
    lambda x, rng: (
        x if x.is_floating_point() or x.dtype == torch.bool else x * rng.choice([-1, 99])
    ),
    resized,
    restrided,
    restrided,
    negated_view,
)


def changed(arguments, rng):
    arguments = list(arguments)
    for at in rng.choices(range(len(arguments)), k=rng.randint(1, 3)):
        x = arguments[at]
        if isinstance(x, torch.Tensor) and not (x.is_meta or x.is_complex()):
            arguments[at] = rng.choice(CHANGES)(x, rng)
        elif type(x) is int:
            arguments[at] = rng.choice([-1, 0, x + 1, 2**40])
    return arguments


def call(op, arguments):
    try:
        found = op(*arguments)
    except REFUSALS:
        return None
    return [found] if isinstance(found, torch.Tensor) else list(found)


def total_cost(cost, columns):
    return (cost * (columns[..., None] == torch.arange(cost.shape[-1]))).sum((-2, -1))


def well_formed(name):
    arguments = samples()[name]
    if name in ("batch_moments", "distance_scores", "merged_moments"):  # a state that can occur
        state, batch = torch.zeros(87), samples()["batch_moments"][1:]
        for _ in range(2):
            moments = torch.ops.bayes_kernels.batch_moments(state, *batch)
            state = torch.ops.bayes_kernels.merged_moments(state, moments, 4)
        return (state, moments, 4) if name == "merged_moments" else (state, *arguments[1:])
    return arguments


@each_op
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_call_gives_what_the_reference_does_or_is_refused(name, monkeypatch):
    rng, good, answered = random.Random(name), well_formed(name), 0
    kernel, composite = (
        getattr(x, name) for x in (torch.ops.bayes_kernels_cpu, torch.ops.bayes_kernels)
    )
    for _ in range(150):
        arguments = changed(good, rng)
        results = [call(kernel, [*arguments, False]), call(composite, arguments)]
        if arguments[0].is_meta or results == [None, None]:
            continue
        with monkeypatch.context() as patch:
            patch.setenv("BAYES_KERNELS_BACKEND", "reference")
            expected = call(composite, arguments)
        assert expected is not None
        if results[0] is not None:
            answered += 1
            for ours, exact in zip(results[0], expected, strict=False):
                if name == "linear_assignment":  # Ties may fall either way.
                    ours, exact = (total_cost(arguments[0], x) for x in (ours, exact))
                torch.testing.assert_close(
                    ours, exact, atol=0.03, rtol=0.03, equal_nan=True, check_dtype=False
                )
    assert answered > 10


@pytest.mark.parametrize(
    "name", ["permuted_attention", "sinkhorn", "fused_linear", "pooled_linear", "pass_summary"]
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_backward_call_survives_anything_as_its_saved_tensor(name):
    rng, arguments, kernels = random.Random(name), samples()[name], torch.ops.bayes_kernels_cpu
    if name == "sinkhorn":  # large enough to keep its iterations
        arguments = (torch.randn(2, 30, 30), *[None] * 4, *arguments[5:])
    *results, saved = getattr(kernels, name)(*arguments, True)
    backward, answered = getattr(kernels, f"{name}_backward"), 0
    for _ in range(100):
        noise = (
            torch.randint(256, (saved.nbytes,), dtype=torch.uint8).view(saved.dtype)
            if saved.numel()
            else saved
        )
        junk, *rest = changed([noise.view(saved.shape), *results, *arguments], rng)
        answered += call(backward, [junk, rng.randrange(-1, 64), *rest]) is not None
    assert answered > 10


def test_every_op_that_waits_for_a_gpu_says_so():
    waiting = {
        (op, backend)
        for op in backends.OPS.keys() - {"gumbel_sinkhorn"}
        for backend in ("reference", *backends.fused(op))
        if (kernel := getattr(getattr(torch.ops, f"bayes_kernels_{backend}"), op, None))
        and torch.Tag.cudagraph_unsafe in kernel.default.tags
    }
    assert waiting == {("linear_assignment", name) for name in ("reference", "triton", "cuda")}
