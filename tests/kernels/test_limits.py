"""Sizes past a limit, the reference's memory, and noise under a checkpoint."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bayes_kernels import gumbel_sinkhorn, permuted_attention
from bayes_kernels._ops.attention import reference
from bayes_kernels._runtime import limits
from tests.processes import ROOT


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options", [{"n_samples": 10**9}, {"n_samples": 10**6}, {"n_iters": 10**9}]
)
def test_absurd_sinkhorn_sizes_are_refused(backend, options):
    with pytest.raises(ValueError, match="the limit is"):
        gumbel_sinkhorn(torch.zeros(200, 200), backend=backend, **options)


def test_the_manual_lists_every_limit():
    rows = re.findall(
        r"^\| (`.*?) \| ([\d,]+) \|", (ROOT / "docs/limits.md").read_text("utf-8"), re.MULTILINE
    )
    listed = {
        name.strip("`"): int(most.replace(",", ""))
        for names, most in rows
        for name in names.split(", ")
    }
    assert listed.items() >= limits.COUNTS.items()


@pytest.mark.parametrize("mask", ["keys", "pairs"])
def test_without_gradients_the_reference_works_in_pieces(mask, monkeypatch):
    x, positions = torch.randn(2, 2, 70, 4).double(), torch.rand(3, 70).argsort()
    attends = torch.rand(2, 1, 1 if mask == "keys" else 70, 70) < 0.8

    def run():
        torch.manual_seed(1)
        rest = {"query_mask": attends[:, 0, 0], "reduce": "mean_var"}
        with torch.profiler.profile(record_shapes=True) as profile:
            out = permuted_attention(
                x, x, x, positions, torch.randn(2, 5), attends, 0.2, True, **rest
            )
        return out, max(e.input_shapes[0][2] for e in profile.events() if e.name == "aten::softmax")

    whole, rows = run()
    monkeypatch.setattr(reference, "_MOST_SCORES", 1)
    in_pieces, fewer = run()
    torch.testing.assert_close(in_pieces, whole)
    assert (rows, fewer) == (70, 16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_a_generators_sample_or_refuses(reentrant):
    scores, outside = torch.randn(4, 4, requires_grad=True), torch.Generator().manual_seed(3)

    def seeded_inside(x):
        return gumbel_sinkhorn(x, generator=torch.Generator().manual_seed(3)).square().sum()

    (expected,) = torch.autograd.grad(seeded_inside(scores), scores)
    checkpoint(seeded_inside, scores, use_reentrant=reentrant).backward()
    torch.testing.assert_close(scores.grad, expected)
    for _ in range(2):  # so that the state after the checkpoint's draw is one that has been seen
        gumbel_sinkhorn(scores, generator=outside)
    outside.manual_seed(3)
    loss = checkpoint(
        lambda x: gumbel_sinkhorn(x, generator=outside), scores, use_reentrant=reentrant
    )
    with pytest.raises(RuntimeError, match="seed it inside the checkpointed function"):
        loss.square().sum().backward()
