"""An op's proof on a new card, and the tuner. The card is pretended; the cache is real."""

import json
import subprocess
import warnings

import pytest
import torch

from bayes_kernels.__main__ import main
from bayes_kernels._runtime import backends, cards, cuda, proofs, triton, tuning
from bayes_kernels._runtime.tuning import Key, Tiles
from bayes_kernels._tools import check, prove, tune
from bayes_kernels._tools.parity.case import Comparison

KEY = Key("token_peaks", 1)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The card's file. Triton's backends are not missing, and those of CUDA C++ are."""
    file = tmp_path / "cards" / "card.json"
    monkeypatch.setattr(cards, "path", lambda index: file)
    facts = {"is_available": True, "device_count": 1, "current_device": 0}
    for name, x in (
        facts | {"is_current_stream_capturing": False, "get_device_name": "X1"}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, x=x: x)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for op in ("sinkhorn", "linear_assignment"):
        monkeypatch.setattr(backends.module(op, "triton"), "why_missing", lambda: None)
    monkeypatch.setattr(cuda, "_load", lambda op: "nvcc was not found.")
    monkeypatch.setattr(cuda, "is_built", lambda op: False)
    monkeypatch.setattr(triton, "architecture", lambda x: 90)
    monkeypatch.setattr(proofs, "_found", {})
    monkeypatch.setattr(backends, "_warned", set())
    tuning.stored.cache_clear()
    yield file
    tuning.stored.cache_clear()


def child(monkeypatch, verdict=None, status=0):
    """Lists the proofs that are started."""
    started = []

    def run(command, **_):
        started.append(command[-3:])
        return subprocess.CompletedProcess(command, status, json.dumps(verdict), "a\nno memory\n")

    monkeypatch.setattr(subprocess, "run", run)
    return started


def chosen(backend=None, op="sinkhorn", **options):
    return backends.resolve(op, backend, "cuda", torch.float32, **options)


def test_a_proof_runs_once_and_is_remembered_until_the_code_changes(card, monkeypatch):
    started = child(monkeypatch)
    assert chosen() == chosen() == "triton"
    proofs._found.clear()  # as in a new process
    assert chosen() == "triton" and started == [["sinkhorn", "triton", "cuda:0"]]
    proofs._found.clear()
    monkeypatch.setattr(proofs, "_code", lambda: "other")
    assert chosen() == "triton" and len(started) == 2


def test_a_failure_warns_once_and_a_named_backend_raises(card, monkeypatch):
    started = child(monkeypatch, "a result is off by 3")
    with pytest.warns(RuntimeWarning, match="on X1: a result is off by 3. `python") as caught:
        assert chosen() == chosen() == "reference"
    proofs._found.clear()
    with pytest.raises(RuntimeError, match="off by 3"):
        chosen("triton")
    assert len(caught) == len(started) == 1


def test_check_replaces_a_remembered_verdict(card, monkeypatch):
    proofs.remember("sinkhorn", "triton", 0, "once wrong")
    row = {"backend": "triton", "device": "cuda", "outcome": "passed", "cause": None}
    check._remember([row | {"op": "sinkhorn"}, row | {"op": "gumbel_sinkhorn"}])
    assert not child(monkeypatch) and chosen() == "triton"
    check._remember([row | {"op": "gumbel_sinkhorn", "cause": "off"}, row | {"op": "sinkhorn"}])
    assert cards.read(card)["proofs"]["sinkhorn triton"]["failure"] == "off"


def test_check_stores_nothing_from_a_full_card_a_spoiled_context_or_half_an_op(card):
    def row(op, cause=None):
        return {"op": op, "backend": "triton", "device": "cuda", "outcome": "", "cause": cause}

    rows = [row("fused_linear", "CUDA out of memory"), row("sinkhorn")]
    check._remember([*rows, row("draw_orders", "CUDA error: fault"), row("pass_summary", "same")])
    assert list(cards.read(card)["proofs"]) == ["draw_orders triton"]


def test_a_child_with_no_verdict_is_not_remembered(card, monkeypatch):
    child(monkeypatch, status=1)
    with pytest.warns(RuntimeWarning, match=r"could not run \(no memory\)"):
        assert chosen() == "reference"
    assert not cards.read(card)["proofs"]


def test_nothing_is_proved_during_a_capture(card, monkeypatch):
    started = child(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert chosen() == "triton" and not started and not proofs._found
    proofs.remember("sinkhorn", "triton", 0, "wrong")
    with pytest.raises(RuntimeError, match="wrong"):
        chosen("triton")


def test_a_cache_that_cannot_be_written_does_not_stop_a_proof(card, monkeypatch):
    card.parent.write_text("not a folder")
    started = child(monkeypatch)
    assert chosen() == chosen() == "triton" and len(started) == 1


def test_the_cuda_solver_is_preferred_only_where_it_is_built(card, monkeypatch):
    child(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert chosen(op="linear_assignment", preferred="cuda") == "triton"
    monkeypatch.setattr(cuda, "_load", lambda op: object())
    monkeypatch.setattr(cuda, "is_built", lambda op: True)
    assert chosen(op="linear_assignment", preferred="cuda") == "cuda"
    assert chosen(op="linear_assignment", preferred="cuda", suited=False) == "cuda"
    assert chosen(op="linear_assignment") == "triton"


def test_the_real_child_says_why_it_could_not_run():
    cause, conclusive = proofs._run_child("sinkhorn", "triton", 99)
    assert not conclusive and "CUDA" in cause.upper()


def test_a_proof_finds_a_planted_bug(monkeypatch):
    assert prove.failure("sinkhorn", "cpu", "cpu") is None
    kernels = backends.module("sinkhorn", "cpu")
    sound = kernels.forward
    monkeypatch.setattr(
        kernels, "forward", lambda p, out, *x: (sound(p, out, *x), out.add_(p.hard))
    )
    assert "hard samples', a result is off by" in prove.failure("sinkhorn", "cpu", "cpu")


def test_every_op_with_a_gpu_kernel_has_a_proof():
    for op in backends.OPS:
        assert any(x.proves for x in prove.CASES[op]) == ("triton" in backends.fused(op)), op


def test_the_fastest_candidate_that_is_right_and_fits_wins(capsys):
    def kernel(tiles):
        if tiles.warps == 8:
            raise MemoryError("out of shared memory")
        return [torch.ones(3) + (tiles.width == 128)]

    def timer(work, best, rival):  # wider is faster, as are more warps
        return best[KEY].width * best[KEY].warps / (rival[KEY].width * rival[KEY].warps)

    work = Comparison(lambda: tuning.launch(KEY, torch.ones(1), kernel), [torch.ones(3)])
    assert tune.search(work, 1e-4, {}, timer) == {KEY: Tiles(64, 4)}
    printed = capsys.readouterr().out
    assert "width 128: skipped: a result is off" in printed and "skipped: MemoryError" in printed
    assert tune.search(work, 1e-4, {KEY: Tiles(32, 2)}, None) == {KEY: Tiles(32, 2)}
    assert tune.search(work._replace(expected=[torch.zeros(3)]), 1e-4, {}, timer) is None


class OnCard:
    is_cuda, device = True, torch.device("cuda:0")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [(Tiles(64, 8)._asdict(), Tiles(64, 8)), (Tiles(63)._asdict(), None), ("fast", None)],
)
def test_only_a_stored_candidate_is_used(card, entry, expected):
    pytest.importorskip("triton")
    cards.update(card, "tiles", {str(KEY): entry})
    assert tuning.launch(KEY, OnCard, lambda tiles: tiles) == (expected or KEY.default())


def test_tuned_tiles_that_do_not_fit_give_way_to_the_defaults(card):
    errors = pytest.importorskip("triton.runtime.errors")
    cards.update(card, "tiles", {str(KEY): Tiles(128)._asdict()})

    def kernel(tiles):
        if tiles.width == 128:
            raise errors.OutOfResources(2, 1, "shared memory")
        return tiles

    assert tuning.launch(KEY, OnCard, kernel) == KEY.default()


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2, "tiles": {"a": 1}}', "\udcff"])
def test_a_damaged_or_newer_record_is_a_new_card(card, text):
    card.parent.mkdir()
    card.write_text(text, errors="surrogateescape")
    assert cards.read(card) == {"tiles": {}, "proofs": {}}


@pytest.mark.parametrize("command", ["tune", "check", "bench"])
@pytest.mark.parametrize(("version", "cause"), [(None, "CPU-only"), ("13.0", "finds no card")])
def test_without_a_gpu_a_command_says_why(capsys, monkeypatch, command, version, cause):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit):
        main([command, "--device", "cuda"])
    assert cause in capsys.readouterr().err
