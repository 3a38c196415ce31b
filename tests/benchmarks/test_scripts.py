"""The three scripts, end to end on generated data."""

import csv
import json
from pathlib import Path

import pytest
import torch

from tests.transformer.hf.toy import FOREIGN, hf, make_rows, make_tokenizer

datasets = pytest.importorskip("datasets")

from bayesian_transformer._workflow import training  # noqa: E402
from benchmarks import (  # noqa: E402
    benchmark_transformer_comparison,
    hyperparameter_sweep,
    run_multiple_benchmarks,
)
from benchmarks._imdb import networks, sweep  # noqa: E402
from benchmarks._imdb.recipe import _TUNED, make_recipes  # noqa: E402
from benchmarks._imdb.study import LABELS, REGRESSIONS  # noqa: E402

pytestmark = pytest.mark.slow


def read_json(path):
    return json.loads(path.read_text())


def read_predictions(folder, row):
    with (folder / f"predictions_{row}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def time_table(report):
    return report.split("## Time and memory\n\n")[1].split("\n\n")[0].splitlines()


def read_test_split(arguments):
    return datasets.Dataset.from_parquet(str(Path(arguments[1]) / "test.parquet"))


@pytest.fixture(scope="module")
def full(toy_arguments, tmp_path_factory):
    output, news = tmp_path_factory.mktemp("full"), tmp_path_factory.mktemp("news")
    outside = datasets.Dataset.from_dict({"text": [f"{x} w1 {x}" for x in FOREIGN]})
    outside.to_parquet(news / "test.parquet")
    more = ["--runs", "2", "--models", "all", "--shift", str(news), "test"]
    run_multiple_benchmarks.main([*toy_arguments, "--output", str(output), *more])
    return output


def test_every_row_learns_and_is_reported(full):
    results = read_json(full / "benchmark_results.json")
    report = (full / "BENCHMARK_REPORT.md").read_text(encoding="utf-8")
    assert results["format_version"] == 1
    assert [results["data"][f"{x}_rows"] for x in ("train", "validation", "test")] == [300, 100, 90]
    assert list(results["models"]) == list(LABELS)
    for row, model in results["models"].items():
        accuracies = [run["accuracy"] for run in model["runs"]]
        assert len(accuracies) == (1 if row in ("ensemble", "ngrams", "naive_bayes") else 2)
        assert min(accuracies) > 0.6, row
        assert f"{100 * sum(accuracies) / len(accuracies):.2f}" in report
    timed = LABELS.keys() - {"plain", "pairs", "adversarial"}
    trained = timed & set(networks.NAMES)
    assert set(results["timing"]["epoch"]) == {*trained, "standard/unfused", "naive_bayes"}
    assert all(results["timing"]["inference"][row]["seconds"] > 0 for row in timed)
    sizes = {row: model["parameters"] for row, model in results["models"].items()}
    assert sizes["plain"] == sizes["adversarial"] < sizes["pairs"] == sizes["bayesian"]
    assert "## The transformers alone" in report
    assert results["timing"]["inference"]["standard"]["over_standard"] == 1
    epoch_ratios = {x[1]: x[3] for x in (line.split("| ") for line in time_table(report))}
    assert [epoch_ratios[f"{LABELS[x]} "] for x in ("mc_dropout", "ensemble")] == ["1.00 ", "5.00 "]
    assert "ignores word order" in report and "`word_dropout` 0.1 and 0.2" in report
    assert "resuming" not in (full / "training.log").read_text()
    (shifted,) = results["shift"].values()
    assert shifted["bayesian/unfamiliarity"]["mean"] == 1
    for name in ("benchmark_comparison", "speedup_analysis", "reliability", "risk_coverage"):
        assert (full / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "bayesian, seed 1, epoch 2/2" in (full / "training.log").read_text()


@pytest.mark.parametrize("row", LABELS)
def test_predictions_are_in_file_order_and_give_the_accuracy(full, toy_arguments, row):
    rows = read_predictions(full, row)
    assert [x["label"] for x in rows] == list(read_test_split(toy_arguments)["label"])
    accuracy = read_json(full / "benchmark_results.json")["models"][row]["runs"][0]["accuracy"]
    assert sum(x["prediction"] == x["label"] for x in rows) / 90 == pytest.approx(accuracy)
    total, aleatoric, epistemic = (
        torch.tensor([float(x[f"{part}_uncertainty"]) for x in rows])
        for part in ("total", "aleatoric", "epistemic")
    )
    torch.testing.assert_close(total, aleatoric + epistemic)
    assert (epistemic.max() > 1e-6) == (row not in ("true_order", "standard", *REGRESSIONS))


def test_the_saved_model_gives_the_predictions(full, toy_arguments):
    model = hf.BayesianTransformerForSequenceClassification.from_pretrained(full / "model_bayesian")
    out = model.predict(**make_tokenizer()(list(read_test_split(toy_arguments)["text"])))
    rows = read_predictions(full, "bayesian")
    labels = [model.config.id2label[index] for index in out["probs"].argmax(1).tolist()]
    assert labels == [x["prediction"] for x in rows]
    confidence = torch.tensor([float(x["confidence"]) for x in rows])
    torch.testing.assert_close(out["probs"].amax(1), confidence)


def killed_after(steps, patch):
    """Returns the list of steps taken."""
    real_step, taken = training.step, []

    def step(*args):
        if len(taken) == steps:
            raise KeyboardInterrupt
        taken.append(None)
        return real_step(*args)

    patch.setattr(training, "step", step)
    return taken


def test_a_killed_run_resumes_to_the_same_result(full, toy_arguments, tmp_path, monkeypatch):
    arguments = [*toy_arguments, "--output", str(tmp_path), "--models", "bayesian"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="resumes"):
        killed_after(13, patch)  # an epoch has 10
        benchmark_transformer_comparison.main(arguments)
    monkeypatch.setattr("benchmarks._imdb.timing._BATCHES", 1)
    taken = killed_after(None, monkeypatch)
    benchmark_transformer_comparison.main(arguments)
    assert len(taken) < 20
    assert read_predictions(tmp_path, "bayesian") == read_predictions(full, "bayesian")


def test_results_are_kept_and_runs_are_reused_only_by_their_own_code(
    toy_arguments, tmp_path, monkeypatch
):
    monkeypatch.setattr("benchmarks._imdb.plots.draw_all", lambda *_: None)
    monkeypatch.setattr(
        "benchmarks._imdb.timing.time_rows", lambda *_: {"epoch": {}, "inference": {}}
    )
    monkeypatch.setattr("benchmarks._imdb.command.OUTPUT", tmp_path)
    taken = killed_after(None, monkeypatch)

    def steps(*more):
        taken.clear()
        benchmark_transformer_comparison.main([*toy_arguments, "--models", "standard", *more])
        return len(taken)

    assert (steps(), steps()) == (20, 0)
    report = (tmp_path / "data" / "benchmark_results.json").read_text()
    assert str(Path(toy_arguments[1]).parent) not in report
    with pytest.raises(SystemExit, match="holds the results of other seeds"):
        steps("--seed", "1")
    with pytest.raises(SystemExit, match="holds the results of other data"):
        steps("--test-split", "train")
    monkeypatch.setattr("benchmarks._imdb.runs._code_digest", lambda: "changed")
    assert (steps("--reuse-runs"), steps(), steps("--seed", "1", "--overwrite")) == (0, 20, 20)
    cache = Path(datasets.config.HF_DATASETS_CACHE, "bayes_kernels")
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.iterdir()))


def test_use_cases(toy_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks._imdb.use_cases._SIZES", (30, 8000))
    monkeypatch.setattr("benchmarks._imdb.use_cases._FEWEST_ROWS_SEEN", 100)
    monkeypatch.setattr("benchmarks._imdb.use_cases._LONG_EPOCHS", 4)
    more = ["--output", str(tmp_path), "--models", "naive_bayes", "--use-cases", "--quick"]
    benchmark_transformer_comparison.main([*toy_arguments, *more])
    results = read_json(tmp_path / "benchmark_results.json")
    few, many = (results["few_rows"][x]["bayesian"]["accuracy"]["mean"] for x in ("30", "300"))
    assert few < many
    curves = results["active_learning"]
    assert list(curves["bayesian/total"]) == ["9", "19", "38", "self_trained"]
    assert curves["bayesian/total"]["9"] == curves["bayesian/random"]["9"]
    assert curves["bayesian/total"] != curves["bayesian/random"]
    assert [x["hardness"] > 0.5 for x in results["long_run"]] == [True] * 4
    assert "## Active learning" in (tmp_path / "BENCHMARK_REPORT.md").read_text(encoding="utf-8")


def test_the_sweep_resumes_and_never_scores_test_rows(toy_arguments, tmp_path, monkeypatch):
    sizes, score = [], networks.score
    monkeypatch.setattr(networks, "score", lambda net, x: sizes.append(len(x)) or score(net, x))
    arguments = [*toy_arguments, "--models", "bayesian", "--trials", "2", "--output"]
    hyperparameter_sweep.main([*arguments, str(tmp_path / "whole")])
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="resumes"):
        killed_after(33, patch)
        hyperparameter_sweep.main([*arguments, str(tmp_path / "killed")])
    taken = killed_after(None, monkeypatch)
    hyperparameter_sweep.main([*arguments, str(tmp_path / "killed")])
    assert len(taken) == 10
    assert set(sizes) == {100}

    whole, resumed = (read_json(tmp_path / x / "sweep_results.json") for x in ("whole", "killed"))
    assert whole == resumed
    trials = whole["trials"]["bayesian"]
    assert trials[0]["settings"] != trials[1]["settings"]
    assert whole["best"]["bayesian"] == min(trials, key=lambda x: x["nll"])["settings"]
    assert "k_permutations" in whole["best"]["bayesian"]
    tuned = make_recipes({}, tmp_path / "whole" / "sweep_results.json")["bayesian"]
    assert tuned.d_model == whole["recipes"]["bayesian"]["d_model"] == 16
    with pytest.raises(SystemExit, match="another seed"):
        hyperparameter_sweep.main([*arguments, str(tmp_path / "whole"), "--seed", "1"])


def test_two_sweeps_share_a_folder(toy_arguments, tmp_path, monkeypatch):
    arguments = [*toy_arguments, "--trials", "1", "--output", str(tmp_path), "--models"]

    def validate(run):
        run.folder.mkdir(parents=True)
        if run.name == "bayesian":
            hyperparameter_sweep.main([*arguments, "standard"])
        return {"nll": 1.0}

    monkeypatch.setattr(sweep, "_validate", validate)
    hyperparameter_sweep.main([*arguments, "bayesian"])
    assert set(read_json(tmp_path / "sweep_results.json")["trials"]) == {"bayesian", "standard"}


def test_a_sweep_resumes_after_the_defaults_are_retuned(toy_arguments, tmp_path, monkeypatch):
    arguments = [*toy_arguments, "--models", "standard", "--output", str(tmp_path), "--trials"]
    monkeypatch.setattr(
        sweep, "_validate", lambda run: run.folder.mkdir(parents=True) or {"nll": 1}
    )
    with monkeypatch.context() as patch:
        patch.setitem(_TUNED, "standard", {"attention_gain": 9.0})  # outside the searched range
        hyperparameter_sweep.main([*arguments, "1"])
    hyperparameter_sweep.main([*arguments, "2"])
    first, _ = read_json(tmp_path / "sweep_results.json")["trials"]["standard"]
    assert first["settings"]["attention_gain"] == 9
    monkeypatch.setitem(_TUNED, "standard", {"batch_size": 7})  # which is not searched
    with pytest.raises(SystemExit, match="another recipe"):
        hyperparameter_sweep.main([*arguments, "3"])


def test_twenty_untidy_rows(toy_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks._imdb.plots.draw_all", lambda *_: None)
    monkeypatch.setattr("benchmarks._imdb.use_cases.active_learning", lambda _: {})
    lines = [f"{x},{['=1+1', '$a$', 'b'][y]}\n" for x, y in zip(*make_rows(20), strict=True)]
    (tmp_path / "train.csv").write_text("".join(["text,label\n", *lines]))
    (tmp_path / "test.csv").write_text("".join(["text,label\n", lines[0], "w1,\n", *lines[1:4]]))
    (tmp_path / "recipe.json").write_text('{"d_model": 12, "n_heads": 3, "epochs": 1}')
    output = tmp_path / "out"
    (output / "model_standard").mkdir(parents=True)
    arguments = [*toy_arguments, "--data", str(tmp_path), "--output", str(output), "--use-cases"]
    arguments += ["--recipe", str(tmp_path / "recipe.json"), "--drop-unlabelled"]
    benchmark_transformer_comparison.main([*arguments, "--models", "naive_bayes"])

    assert [x["row"] for x in read_predictions(output, "naive_bayes")] == ["0", "2", "3", "4"]
    log = (output / "training.log").read_text()
    assert "are left out" in log and "not in this report: model_standard" in log
    report = (output / "BENCHMARK_REPORT.md").read_text(encoding="utf-8")
    assert "also training texts" in report and "fitted to only 3 row" in report
    assert "## Few training rows" in report
    with pytest.raises(SystemExit, match="two --shift sets"):
        benchmark_transformer_comparison.main(arguments + 2 * ["--shift", str(tmp_path), "train"])


@pytest.mark.parametrize("name", ["checkpoint.pt", "scores.safetensors"])
def test_a_damaged_file_is_named(full, toy_arguments, tmp_path, name):
    (folder,) = (full / "runs").glob("standard-seed0-*")
    damaged = tmp_path / "runs" / folder.name / name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes((folder / name).read_bytes()[:50])
    arguments = [*toy_arguments, "--output", str(tmp_path), "--models", "standard"]
    with pytest.raises(SystemExit, match=f"{name}.*delete it"):
        benchmark_transformer_comparison.main(arguments)


@pytest.mark.parametrize("option", [("--runs", "0"), ("--device", "abacus"), ("--seed", "-1")])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        run_multiple_benchmarks.main(list(option))
    assert repr(option[1]) in capsys.readouterr().err
