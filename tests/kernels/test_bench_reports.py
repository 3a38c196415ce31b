"""The JSON of `bench`, and `--compare`. tests/stored/ opens a real file of each old version."""

import datetime
import json
import re

import pytest

from bayes_kernels.__main__ import main
from bayes_kernels._tools.bench import command, compare, measure, reports
from bayes_kernels._tools.bench.case import Case, Workload


def case(name="work", ms=10.0, ratio=1.0, spread=0.1, baseline="plain", backend="cpu", **sizes):
    row = {"milliseconds": ms, "milliseconds_spread": spread}
    row |= {"our_time_ratio": ratio, "our_time_ratio_spread": spread}
    timings = [row | {"name": "bayes-kernels"}, row | {"name": baseline}]
    return {"name": name, "sizes": sizes, "backend": backend, "timings": timings}


def report(*cases, cpu="One", **settings):
    return reports.new({"CPU": cpu}, settings, {}) | {"cases": list(cases)}


def reopened(content, folder, encoding="utf-8"):
    (folder / "old.json").write_text(json.dumps(content), encoding=encoding)
    return reports.read(str(folder / "old.json"))


def test_a_run_is_dated_and_can_replace_the_report_that_it_is_compared_with(
    capsys, tmp_path, quick_timings
):
    file = str(tmp_path / "last.json")
    flags = ["bench", "--suite", "assignment", "--batch=2", "--n=6", "--seconds=0", "--device=cpu"]
    assert main([*flags, "--json", file]) == 0
    first = reports.read(file)
    assert re.match(r"\d+\.\d+", first["package_version"])
    assert datetime.datetime.fromisoformat(first["date"]).tzinfo
    assert main([*flags, "--json", file, "--compare", file]) == 0
    comparison = capsys.readouterr().out.split("Compared with")[1]
    assert first["date"] in comparison and not re.search("differ|Only in", comparison)


def test_a_ratio_has_the_spread_of_its_rounds(monkeypatch):
    rounds = {"bayes-kernels": [1, 2, 3, 4, 90], "plain": [2, 4, 6, 8, 180]}
    monkeypatch.setattr(measure, "interleaved", lambda *arguments: rounds)
    work = Workload("cpu", list, {"plain": list}, float)
    ours, plain = command.run_case(Case("drifting", lambda: work), "cpu", 0)["timings"]
    assert (ours["milliseconds"], ours["milliseconds_spread"]) == (3000, 2000)
    assert (plain["our_time_ratio"], plain["our_time_ratio_spread"]) == (0.5, 0)
    assert measure.spread([1.0]) is None


@pytest.mark.parametrize("old_spread", [0.1, None])
def test_only_a_change_beyond_the_spreads_is_shown(old_spread):
    old = report(*(case(name, spread=old_spread) for name in ("steady", "later", "better")))
    new = report(case("steady", 10.15, 0.85), case("later", ms=11), case("better", ratio=0.5))
    text = compare.changes(old, new)
    assert re.search(r"later\n  ours, ms .* \+10.0%  slower\n\n", text)
    assert re.search(r"better\n  ours over plain .* -50.0%  faster\n\n2 of 6 figures", text)
    assert "steady" not in text and "differ" not in text
    assert ("stands in" in text) == (old_spread is None)


def test_figures_without_any_spread_are_shown_and_not_judged():
    text = compare.changes(report(case(spread=None)), report(case(ms=20, spread=None)))
    assert "+100.0%  no spread" in text and "2 more have no spread" in text


def test_all_that_makes_two_runs_unlike_is_named():
    broken = {"name": "broken", "sizes": {}, "error": "MemoryError"}
    old = report(case(), case("gone"), case("broken"), passes=5)
    new = report(case(baseline="new", backend="reference"), case("added"), broken, cpu="Two")
    text = compare.changes(old, new)
    for part in (
        "The machine differs: CPU One -> Two",
        "The settings differ: passes 5 -> unset",
        "backend cpu -> reference",
        "baselines only in the old report: plain",
        "baselines only in this run: new",
        "broken\n  failed in this run",
        "Only in the old report:\n  gone",
        "Only in this run:\n  added",
    ):
        assert part in text


def test_a_point_of_a_sweep_meets_the_case_of_its_size():
    one, swept = report(case(passes=5)), report(case(ms=2, passes=1), case(passes=5))
    assert "Only in this run:\n  work, passes=1\n\n0 of 2" in compare.changes(one, swept)
    assert "Only in the old report:\n  work, passes=1\n\n0 of 2" in compare.changes(swept, one)


def test_version_1_keeps_its_failures_and_sets_its_capped_lengths_apart(tmp_path):
    names = [f"layer training step, IMDB lengths, B=32 n<={n}" for n in (512, 128)]
    cases = [{"name": names[0], "error": "MemoryError"}, {"name": names[1], "parity_failure": "1"}]
    stored = {"format_version": 1, "machine": {}, "settings": {"passes": 5}, "cases": cases}
    whole, capped = reopened(stored, tmp_path)["cases"]
    assert whole == cases[0] | {"sizes": {"passes": 5}}
    assert "capped IMDB lengths" in capped["name"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_opens_as_a_shell_may_have_saved_it(tmp_path, encoding):
    assert reopened(saved := report(case()), tmp_path, encoding) == saved


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ([], "no valid 'format_version'"),
        ({"format_version": "2"}, "no valid 'format_version'"),
        ({"format_version": 3}, "format_version 3, and this release reads 1 to 2"),
        ({"format_version": 1, "machine": {}, "checks": []}, "no valid 'settings'"),
        ({"format_version": 1, "settings": {}, "cases": [3]}, "no valid 'name'"),
        (report(case() | {"timings": []}), "no valid 'timings'"),
        (report(case(passes=[5])), "no valid 'passes'"),
        (report(case(ms="10")), "no valid 'milliseconds'"),
        (report(case(ms=0)), "'milliseconds' of 0"),
        (report(case(ratio=float("nan"))), "'our_time_ratio' of nan"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, content, fault):
    with pytest.raises(ValueError, match=f"--compare is .*{fault}.*expected a report"):
        reopened(content, tmp_path)
