"""`python -m bayes_kernels check` passes sound backends, and fails wrong or missing ones."""

import json

import pytest
import torch

from bayes_kernels.__main__ import main
from bayes_kernels._runtime import backends


def check(capsys, *arguments):
    status = main(["check", *arguments])
    return status, capsys.readouterr().out.splitlines()


def test_every_op_passes_on_the_cpu(capsys):
    status, lines = check(capsys, "--device", "cpu")
    assert status == 0 and lines[-1] == f"{len(lines) - 2} passed, 0 failed, 0 missing, on cpu"
    checked = {tuple(line.split()[:2]) for line in lines[1:-1]}
    assert checked == {("layer", "reference"), ("layer", "cpu")} | {
        (op, backend) for op in backends.OPS for backend in (*backends.in_pytorch(op), "cpu")
    } - {("learned_orders", "cpu")}


def test_the_users_shapes_are_reported_with_their_tolerances(capsys):
    main(["check", "--device", "cpu", "--shape", "2", "2", "70", "16", "--json"])
    captured = capsys.readouterr()
    rows = json.loads(captured.out)["checks"]
    assert len(rows) == 8 and {row["op"] for row in rows} == {"permuted_attention", "layer"}
    for row, line in zip(rows, captured.err.splitlines()[1:], strict=False):
        assert "n=70 d=16" in row["case"] and 0 < row["error"] < row["tolerance"]
        assert line.split()[-2:] == [f"{row['error']:.1e}", f"{row['tolerance']:.1e}"]


@pytest.mark.parametrize(
    "arguments", ["--shape 2 0 8 8", "--passes 0", "--json .", "--shape 1 1 8 8 --op sinkhorn"]
)
def test_bad_options_are_refused(capsys, arguments):
    with pytest.raises(SystemExit) as stop:
        main(["check", *arguments.split()])
    assert stop.value.code == 2 and "expected" in capsys.readouterr().err


def crash(*arguments):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("op", "function", "spoil"),
    [
        ("sinkhorn", "forward", lambda p, out, saved: out.mul_(1.01)),
        ("sinkhorn", "backward", lambda p, saved, grad_out, grad: grad.fill_(torch.nan)),
        ("sinkhorn", "forward", crash),
        ("linear_assignment", "solve", lambda p, out: out.copy_(out.flip(1))),
    ],
    ids=["value", "gradient", "crash", "matching"],
)
def test_a_planted_bug_fails(capsys, monkeypatch, op, function, spoil):
    kernels = backends.module(op, "cpu")
    sound = getattr(kernels, function)
    monkeypatch.setattr(kernels, function, lambda *args: (sound(*args), spoil(*args)))
    status, lines = check(capsys, "--device", "cpu", "--op", op)
    assert status == 1
    assert all(("FAILED" in line) == (line.split()[1] == "cpu") for line in lines[1:-1])


@pytest.mark.parametrize(("arguments", "status"), [((), 0), (("--device", "cpu"), 1)])
def test_a_missing_backend_fails_if_its_device_was_named(capsys, monkeypatch, arguments, status):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(backends.module("sinkhorn", "cpu"), "why_missing", lambda: "no compiler")
    actual, lines = check(capsys, "--op", "sinkhorn", *arguments)
    assert actual == status and "1 missing" in lines[-1]
    assert any("MISSING: no compiler" in line for line in lines)


def test_asking_for_a_gpu_fails_where_there_is_none(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit) as stop:
        main(["check", "--device", "cuda"])
    assert stop.value.code == 2
    assert "--device is 'cuda'; this machine has cpu" in capsys.readouterr().err
