"""The size flags of `bench`, their tables and their plot."""

import json
import sys

import pytest

from bayes_kernels.__main__ import main
from bayes_kernels._tools.bench import all_cases, command, roofline, swept_cases
from bayes_kernels._tools.bench.case import Settings

BENCH = ["bench", "--seconds", "0", "--device", "cpu"]


@pytest.fixture
def untimed(monkeypatch):
    """Cases that do no work. Those at n=13 fail."""

    def run_case(case, device, seconds):
        if case.sizes["n"] == 13:
            raise MemoryError("too large")
        row = {"milliseconds": 2.0, "milliseconds_spread": 0.25, "peak_bytes": None}
        row |= {"our_time_ratio": 0.5, "our_time_ratio_spread": None}
        names = ("bayes-kernels", f"{case.sizes.get('passes')} PyTorch passes")
        return {
            "backend": "cpu",
            "threads": 1,
            "parity_error": 0.0,
            "notes": {},
            "roofline": {"limit": "FMA peak", "per_second": 1e11, "share": 0.4},
            "timings": [row | {"name": name} for name in names],
        }

    monkeypatch.setattr(command, "run_case", run_case)
    monkeypatch.setattr(roofline, "rates", lambda device: {})


def table_under(title, output):
    (found,) = (part for part in output.split("\n\n") if part.startswith(f"{title}, on "))
    return [line.split() for line in found.splitlines()[1:]]


def test_a_sweep_names_the_cpu_and_its_share_beside_every_figure(capsys, tmp_path, quick_timings):
    file = tmp_path / "sweep.json"
    sizes = ["--batch", "2", "--n", "12", "6", "12"]
    assert main([*BENCH, "--suite", "assignment", *sizes, "--json", str(file)]) == 0
    report, output = json.loads(file.read_text()), capsys.readouterr().out
    assert (report["settings"]["n"], report["settings"]["batch"]) == ([6, 12], 2)
    assert [case["sizes"]["n"] for case in report["cases"]] == [6, 12]
    _, *rows = table_under("linear_assignment, one thread", output)
    assert [row[:2] for row in rows] == [["6", "2"], ["12", "2"]]
    starts = ("  bayes-kernels", "| linear_assignment")
    figures = [line for line in output.splitlines() if line.startswith(starts)]
    assert len(figures) == 4
    assert all(report["machine"]["CPU"] in line and "% of" in line for line in figures)


def test_a_second_size_splits_the_tables(capsys, untimed):
    assert main([*BENCH, "--suite", "attention", "--n", "13", "64", "--passes", "2", "3"]) == 1
    output = capsys.readouterr().out
    for k in (2, 3):
        title = f"attention forward with variance, local orders, passes={k}"
        _, failed, timed = table_under(title, output)
        assert (failed[:3], timed[:4]) == (["13", "315", "failed"], ["64", "64", "2.000", "±0.250"])
        assert f"B=64 n=64, local orders, passes={k} |" in output


def test_a_baseline_that_is_named_after_k_is_one_column(capsys, untimed):
    assert main([*BENCH, "--suite", "attention", "--passes", "2", "3"]) == 0
    title = "attention forward and backward, local orders, batch=8, n=512"
    header, *rows = table_under(title, capsys.readouterr().out)
    assert " ".join(header).count("over") == 1 and [row[0] for row in rows] == ["2", "3"]


def test_a_case_runs_once_though_it_ignores_the_sweep_or_is_in_two_suites():
    points = [Settings(heads=2), Settings(heads=3)]
    assert len(swept_cases(points, ["sinkhorn"])) == len(all_cases(Settings(), ["sinkhorn"]))
    names = [case.name for case in all_cases(Settings(), ["attention", "headline", "attention"])]
    assert len(names) == len(set(names))


def test_a_long_n_does_not_get_the_batch_of_a_short_one():
    batches = {case.sizes["batch"] for case in all_cases(Settings(n=2048))}
    assert batches == {2, 40}


@pytest.mark.parametrize("sizes", [["--n", "8", "13", "32"], ["--n", "8", "--radius", "0", "4"]])
def test_the_plot(tmp_path, untimed, sizes):
    pytest.importorskip("matplotlib")
    main([*BENCH, "--suite", "memory", "padded", *sizes, "--plot", str(tmp_path / "sweep.png")])
    (file,) = tmp_path.iterdir()
    assert file.name == "sweep.png" and file.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--n 8 0", "--n is 0; expected 1 to"),
        ("--radius -1", "--radius is -1; expected 0 to"),
        ("--d-ff 0", "--d-ff is 0"),
        ("--passes 5 99999", "--passes is 99999; expected 1 to 1,024"),
        ("--n 32,64", "--n: invalid int value"),
        ("--suite attention --d-ff 8 16", "no case of --suite attention depends on it"),
        ("--device tpu", "--device is"),
        ("--seconds nan", "--seconds is"),
        ("--json no/such/folder", "--json is"),
        ("--json file/out.json", "--json is"),
        ("--json=", "--json is"),
        ("--plot out.png", "--plot is for a sweep"),
        ("--n 8 9 --plot out.txt", "ends in .png"),
        ("--n 8 9 --plot no/out.png", "writable folder"),
        ("--n 8 9 --plot out.png", "pip install matplotlib"),
        ("--compare missing.json", "--compare is 'missing.json', which cannot be read"),
        ("--compare file", "--compare is 'file', which is not JSON"),
    ],
)
def test_bad_flags_are_refused_before_any_work(capsys, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(roofline, "rates", lambda device: pytest.fail("it has started"))
    with pytest.raises(SystemExit, match="2"):
        main([*BENCH, *flags.split()])
    assert message in capsys.readouterr().err
