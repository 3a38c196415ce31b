"""The ops as PyTorch sees them: exported programs stay portable, and kernels trust no caller."""

import itertools

import pytest
import torch

from bayes_kernels._runtime import backends
from tests.calls import calls
from tests.transformer.test_layer import lengths_mask, make_layer


def samples():
    """Good arguments for each op, with every optional tensor that the CPU's kernel takes."""
    key, mask, x = torch.tensor([1, 2]), torch.rand(2, 6) < 0.7, torch.randn(2, 6, 4)
    heads, order, weight = torch.randn(2, 3, 6, 4), torch.randperm(6)[None], torch.randn(5, 4)
    vector, scores = torch.randn(5), torch.randn(2, 3, 3)
    state = torch.rand(87)
    batch = (state, x, mask, torch.rand(2), torch.rand(2, 6))
    return {
        "permuted_attention": (
            *(heads, heads, heads, torch.randn(3, 3), torch.zeros(1, 2, 2), order),
            *(order.expand(2, 6), mask[:, None, None], mask, key, 0.1, False, 0.5, "mean_var"),
        ),
        "sinkhorn": (
            *(scores, None, None, key, key, key, torch.tensor(0.5)),
            *(2, 1.0, 3, 1.0, False, False, None, False),
        ),
        "linear_assignment": (scores, key, key + 1, False, True, 0.5),
        "fused_linear": (
            *(x, weight, vector, torch.randn(2, 6, 5), vector, vector, None, None, mask, key),
            *(0.1, False, 0.1, 1e-5, False, None),
        ),
        "pooled_linear": (x, weight, vector, mask),
        "pooled_passes": (
            torch.randn(3, 2, 6, 4),
            x,
            weight[:4],
            *x[0, :3],
            weight,
            vector,
            mask,
            1e-5,
        ),
        "pass_summary": (x[..., :3].abs(), x[..., :3], x, mask, None),
        "batch_moments": batch,
        "distance_scores": batch,
        "merged_moments": (state, torch.rand(54), 4),
        "draw_orders": (torch.ones(4), scores, mask, "fixed", 2, 6, 0.0),
    }


each_op = pytest.mark.parametrize(
    "name", sorted(backends.OPS.keys() - {"gumbel_sinkhorn", "learned_orders"})
)


def spoiled(arguments, count):
    """The arguments, each time with one of the first `count` tensors of another kind."""
    changes = (
        lambda x: x.to(torch.int32 if x.is_floating_point() else torch.complex64),
        lambda x: x.new_zeros(*x.shape[:-1], 8) if x.dim() > 1 else x.new_zeros(7, 1),
    )
    places = [at for at, x in enumerate(arguments) if isinstance(x, torch.Tensor)]
    for at, change in itertools.product(places[:count], changes):
        yield at, [*arguments[:at], change(arguments[at]), *arguments[at + 1 :]]


@each_op
def test_a_schema_names_no_backend_and_no_buffer(name):
    op, arguments = getattr(torch.ops.bayes_kernels, name).default, samples()[name]
    assert len(op._schema.arguments) == len(arguments)
    found = op(*arguments)
    *results, _saved = getattr(torch.ops.bayes_kernels_cpu, name)(*arguments, False)
    torch.testing.assert_close([found] if len(results) == 1 else list(found), results)


@each_op
def test_a_kernel_checks_its_own_arguments(name):
    kernel, arguments = getattr(torch.ops.bayes_kernels_cpu, name), samples()[name]
    tensors = sum(isinstance(x, torch.Tensor) for x in arguments)
    refused = []
    for at, changed in spoiled(arguments, tensors):
        try:
            kernel(*changed, True)
        except (TypeError, ValueError):
            refused.append(at)
    # Any rectangle is a problem of assignment, and features come in any number.
    assert len(refused) == 2 * tensors - (
        name in ("linear_assignment", "pass_summary", "sinkhorn")
    ), refused


@pytest.mark.parametrize(
    "name", ["permuted_attention", "sinkhorn", "fused_linear", "pooled_linear", "pass_summary"]
)
def test_a_backward_kernel_checks_what_it_is_handed(name):
    kernels, arguments = torch.ops.bayes_kernels_cpu, samples()[name]
    *results, saved = getattr(kernels, name)(*arguments, True)
    backward = getattr(kernels, f"{name}_backward")
    assert backward(saved, 1, *results, *arguments)[0].isfinite().all()
    for _, (other, *upstream) in spoiled([saved, *results], 1 + len(results)):
        with pytest.raises(ValueError, match="expected torch"):
            backward(other, 1, *upstream, *arguments)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fused_linear", torch.float64),
        ("pooled_linear", torch.bfloat16),
        ("pooled_linear", torch.float64),
    ],
    ids=str,
)
def test_a_kernel_refuses_other_dtypes(name, dtype):
    cast = [
        x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in samples()[name]
    ]
    with pytest.raises(ValueError, match=f"does not support {dtype}"):
        getattr(torch.ops.bayes_kernels_cpu, name)(*cast, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_an_exported_layer_chooses_its_backends_as_it_runs(dtype):
    layer, x, mask = make_layer().eval(), torch.randn(2, 12, 32), lengths_mask(12, 12, 5)
    with torch.no_grad():
        program = torch.export.export(layer, (x, mask))
    ours = {node.target.name() for node in program.graph.nodes if "bayes" in str(node.target)}
    assert ours == {
        f"bayes_kernels::{x}" for x in ("draw_orders", "fused_linear", "permuted_attention")
    }
    exported, x = program.module().to(dtype), x.to(dtype).requires_grad_()
    outputs = [one(x, mask)["hidden_states"] for one in (exported, layer.to(dtype))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in outputs))
    fused = "bayes_kernels_cpu::fused_linear" in calls(lambda: exported(x, mask))
    assert fused == (dtype != torch.float64)
