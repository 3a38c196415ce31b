"""python -m bayes_kernels info | build | bench"""

import json

import pytest
import torch

from bayes_kernels.__main__ import main
from bayes_kernels._ops.attention import cpu
from bayes_kernels._tools.bench import all_cases, attention, command, measure, roofline
from bayes_kernels._tools.bench.case import Case, Settings, Workload
from benchmarks import attention_scaling
from tests import processes, tracing

SMALL = ["bench", "--batch", "2", "--n", "20", "--seconds", "0", "--device", "cpu"]


def test_info_names_the_choices(capsys, monkeypatch):
    monkeypatch.setenv("BAYES_KERNELS_ISA", "baseline")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert "instruction set: baseline" in output
    assert "permuted_attention in float32 on cpu gets cpu" in output


def test_build_fails_with_the_reason(tmp_path):
    environment = {"CXX": "no-such-compiler", "BAYES_KERNELS_CACHE": tmp_path}
    environment |= tracing.child_variables()
    output = processes.run("-m", "bayes_kernels", "build", status=1, **environment)
    assert "missing: the C++ compiler 'no-such-compiler' was not found" in output


def test_bench_writes_a_table_and_json(capsys, tmp_path, quick_timings):
    file = tmp_path / "results.json"
    assert main([*SMALL, "--suite", "attention", "layer", "--json", str(file)]) == 0
    report, output = json.loads(file.read_text()), capsys.readouterr().out
    assert report["format_version"] == 2
    assert report["machine"]["CPU"] in output
    assert len(report["cases"]) == output.count("backend: cpu") >= 7
    for case in report["cases"]:
        assert case["parity_error"] < 1e-4
        assert [row["our_time_ratio"] == 1 for row in case["timings"][:2]] == [True, False]


def test_bench_reports_each_share_of_the_roofline(capsys, quick_timings):
    assert main([*SMALL, "--suite", "large", "--json"]) == 0
    output = capsys.readouterr()
    report = json.loads(output.out)
    rates = report["limits_per_second"]
    assert set(rates) == {"FMA peak", "memory bandwidth"} and min(rates.values()) > 0
    assert output.err.count("% of its limit") == len(report["cases"]) == 4
    forward, *_, matching = (case["roofline"] for case in report["cases"])
    assert (forward["flops"], forward["bytes"]) == (2 * 20 * 20 * 80, 2 * 20 * 20 * 8)
    assert (matching["flops"], matching["limit"]) == (None, "memory bandwidth")


@pytest.mark.parametrize(
    ("flops", "size", "limit", "share"),
    [(600, 10, "FMA peak", 0.5), (100, 30, "memory bandwidth", 0.25)],
)
def test_the_share_is_of_the_limit_that_binds_in_the_same_round(
    monkeypatch, flops, size, limit, share
):
    rates = {"FMA peak": 100, "memory bandwidth": 10}
    probes = {name: lambda rate=rate: roofline.Probe(list, rate) for name, rate in rates.items()}
    drifting = {"bayes-kernels": [12, 24, 48], "roofline probe": [1, 2, 4]}
    monkeypatch.setattr(roofline, "rates", lambda device: rates)
    monkeypatch.setattr(roofline, "_PROBES", probes)
    monkeypatch.setattr(measure, "interleaved", lambda *arguments: drifting)
    work = Workload("cpu", list, {}, float, flops=flops, bytes=size)
    found = command.run_case(Case("drifting", lambda: work), "cpu", 0)["roofline"]
    assert (found["limit"], found["share"], found["per_second"]) == (limit, share, rates[limit] / 2)


def test_there_is_no_share_without_counts_or_on_a_gpu():
    assert roofline.limit_of(Workload("cpu", list, {}, float), "cpu") is None
    assert roofline.limit_of(Workload("triton", list, {}, float, flops=1), "cuda") is None


def test_a_quick_probe_does_not_make_a_slow_case_repeat(monkeypatch):
    monkeypatch.setattr(measure, "seconds_per_call", lambda work, device, calls=1: work())
    times = measure.interleaved({"slow": lambda: 9, "probe": lambda: 0.01}, "cpu", 0, "probe")
    assert times == {"slow": [9], "probe": [0.01]}
    assert measure.interleaved({"slow": lambda: 9}, "cpu", 0, fewest_rounds=7) == {"slow": [9] * 7}


@pytest.mark.slow
def test_attention_scaling_writes_its_points_and_its_plot(tmp_path):
    pytest.importorskip("matplotlib")
    sizes = ["--lengths", "24", "12", "--passes", "2", "--n", "16"]
    attention_scaling.main([*sizes, "--seconds", "0", "--out", str(tmp_path)])
    report = json.loads((tmp_path / "attention_scaling.json").read_text())
    points = [*report["against_n"], *report["against_k"]]
    assert [(point["n"], point["k"]) for point in points] == [(12, 5), (24, 5), (16, 2)]
    assert all(point[line] > 0 for point in points for line in attention_scaling.LINES)
    assert (tmp_path / "attention_scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", [["--lengths", "9999"], ["--passes", "0"], ["--seconds", "-1"]])
def test_attention_scaling_refuses_bad_flags(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        attention_scaling.main(flags)
    assert f"error: {flags[0]} is" in capsys.readouterr().err


def test_bench_does_not_time_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(cpu, "forward", lambda p, out, var, saved: out.zero_().numel())
    assert main([*SMALL, "--suite", "attention", "--json"]) == 1
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert all("parity_failure" in case and "timings" not in case for case in cases)


@pytest.mark.parametrize("way", attention.K_PASSES)
@pytest.mark.parametrize("n", [5, 30])
def test_the_baselines_compute_the_same_passes(way, n):
    inputs = attention.inputs(Settings(), 2, n, local=False)
    expected = attention.permuted_attention(*inputs, reduce="mean_var")
    torch.testing.assert_close(tuple(attention._reduced(way, "mean_var")(*inputs)), expected)


def test_the_thread_count_is_set_only_by_the_last_cases(monkeypatch):
    limited = [case.threads is not None for case in all_cases(Settings())]
    assert limited == sorted(limited) and any(limited)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: pytest.fail("it slows the baseline"))
    with measure.thread_count(None), measure.thread_count(torch.get_num_threads()):
        pass
