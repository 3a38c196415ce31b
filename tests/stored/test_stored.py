"""What each release stored opens whole, and gives the outputs that it gave. See write.py."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.transformer.hf import toy

pytest.importorskip("safetensors")

from safetensors.torch import load_file

from bayes_kernels.__main__ import main as kernels_command
from bayes_kernels._tools.bench import reports
from bayesian_transformer.calibration import TemperatureScaler
from tests.stored.write import CONVERTED, IMDB, LAYERS, layer_outputs


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("*.zip")), ids=Path.stem.fget
)
def release(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_keeps(actual, stored):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        for name in stored:
            assert_keeps(actual[name], stored[name])
    else:
        torch.testing.assert_close(actual, stored, atol=2e-5, rtol=1e-4)


def load_whole(auto, folder):
    model, info = getattr(toy.transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def as_in_version_1(out):
    """Its `epistemic` was the spread, and its `total` the sum. CHANGELOG.md has the correction."""
    if not isinstance(out, dict):
        return out
    spread, aleatoric = out["spread"], out["aleatoric_uncertainty"]
    assert not out["epistemic_uncertainty"].any()
    assert torch.equal(out["uncertainty"]["total"].argsort(), aleatoric.argsort())
    return out | {
        "epistemic_uncertainty": spread,
        "token_uncertainty": out["token_spread"],
        "uncertainty": {"total": spread + aleatoric, "epistemic": spread, "aleatoric": aleatoric},
    }


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, backend, monkeypatch):
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", backend)
    x, real, outputs = torch.load(f"{name}.outputs.pt")
    for state in (torch.load(f"{name}.pt"), load_file(f"{name}.safetensors")):
        layer = LAYERS[name]().eval()
        layer.load_state_dict(state)
        layer.load_state_dict(layer.state_dict())
        found = layer_outputs(layer, x, real)
        if state["format_version"] == 1:
            found = {key: as_in_version_1(out) for key, out in found.items()}
        assert_keeps(found, outputs)


def test_a_scaler():
    scaler, (logits, scaled) = TemperatureScaler(), torch.load("scaler.outputs.pt")
    scaler.load_state_dict(torch.load("scaler.pt"))
    assert_keeps(scaler(logits), scaled)


def test_the_classifier_and_its_next_save():
    batch, outputs, rule = torch.load("classifier.outputs.pt")
    first = json.loads(Path("classifier/config.json").read_text())["format_version"] == 1
    for folder in ("classifier", "again"):
        model = load_whole("AutoModelForSequenceClassification", folder)
        predicted, logits = model.predict(**batch), model(**batch).logits
        if first:  # It left the temperature out of `forward`.
            logits = logits * model.calibrator.temperature
            layers = model._encode(
                model.layers, *model._embed(batch["input_ids"], batch["attention_mask"]), True
            )
            predicted["layer_uncertainty"] = as_in_version_1(layers)["uncertainty"]["total"]
        assert_keeps({"forward": logits, "predict": predicted}, outputs)
        assert list(model.review_threshold) == rule
        model.save_pretrained("again")


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_and_its_next_save(name):
    (batch, outputs), auto = torch.load(f"{name}.outputs.pt"), f"AutoModel{CONVERTED[name][1]}"
    # A token classifier's predictions at padding mean nothing.
    rows = batch["attention_mask"].bool() if "Token" in auto else slice(None)

    # Version 1 left the temperature out of these logits.
    first = json.loads(Path(name, "config.json").read_text())["bayesian_format_version"] == 1
    scale = 1.7 if first else 1

    def at_rows(x):
        return {key: at_rows(part) for key, part in x.items()} if isinstance(x, dict) else x[rows]

    for folder in (name, "again"):
        model = load_whole(auto, folder)
        assert_keeps(model(**batch).logits * scale, outputs["forward"])
        assert_keeps(model.passes(**batch, branch_layers=2)["logits"] * scale, outputs["passes"])
        predicted = model.predict(**batch)
        assert_keeps(
            at_rows({key: predicted[key] for key in outputs["predict"]}),
            at_rows(outputs["predict"]),
        )
        assert "needs_review" not in predicted and "unfamiliarity" not in predicted
        model.save_pretrained("again")
    model.load_state_dict(load_file(f"{name}/model.safetensors"))
    assert_keeps(model.passes(**batch, branch_layers=2)["logits"] * scale, outputs["passes"])


def confidences(row):
    with open(f"imdb/out/predictions_{row}.csv", encoding="utf-8-sig") as file:
        return torch.tensor([float(line["confidence"]) for line in csv.DictReader(file)])


def run_folders():
    return sorted(Path("imdb/out/runs").iterdir())


@pytest.fixture
def compare(monkeypatch, tmp_path):
    """Runs the comparison on the stored output folder, and returns its log."""
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path / "c")
    pytest.importorskip("matplotlib")
    from benchmarks import benchmark_transformer_comparison
    from benchmarks._imdb.recipe import PLAIN

    monkeypatch.setattr("benchmarks._imdb.plots.draw_all", lambda *_: None)
    monkeypatch.setattr("benchmarks._imdb.timing._measure", lambda *_: {})
    monkeypatch.setattr("benchmarks._imdb.report.markdown", lambda _: "")

    recipe = Path("imdb/recipe.json")
    if (
        torch.load(run_folders()[0] / "checkpoint.pt")["format_version"] == 1
    ):  # as CHANGELOG.md says
        earlier = PLAIN | {
            "ngrams": False,
            "standard": {"word_dropout": 0.2, "embedding_eps": 0.01},
        }
        recipe.write_text(json.dumps(earlier | json.loads(recipe.read_text())))

    def run():
        benchmark_transformer_comparison.main([*IMDB, "--output", "imdb/out", "--reuse-runs"])
        return Path("imdb/out/training.log").read_text()

    return run


@pytest.mark.parametrize("source", ["scores", "checkpoint"])
def test_an_imdb_run_is_found_and_gives_its_predictions(compare, source):
    folders, rows = run_folders(), ("bayesian", "standard")
    stored = [confidences(row) for row in rows]
    standard = load_file("imdb/out/model_standard/model.safetensors")
    for folder in folders if source == "checkpoint" else ():
        (folder / "scores.safetensors").unlink()
    log = compare()
    assert "epoch" not in log and ("scoring" in log) == (source == "checkpoint")
    assert run_folders() == folders
    assert_keeps([confidences(row) for row in rows], stored)
    assert_keeps(load_file("imdb/out/model_standard/model.safetensors"), standard)


def test_an_imdb_checkpoint_trains_on(compare):
    """Its optimiser knows the weights only by their order."""
    for folder in run_folders():
        (folder / "scores.safetensors").unlink()
        saved = torch.load(folder / "checkpoint.pt")
        saved["history"].pop()
        torch.save(saved, folder / "checkpoint.pt")
    stored = confidences("bayesian")
    assert compare().count("resuming after epoch 1") == 2
    assert_keeps(confidences("bayesian"), stored)  # the schedule has reached a rate of 0


def test_the_results_of_imdb_and_of_a_sweep():
    pytest.importorskip("datasets")
    from benchmarks._imdb import report
    from benchmarks._imdb.recipe import make_recipes

    results = json.loads(Path("imdb/out/benchmark_results.json").read_text())
    assert f"{100 * results['models']['bayesian']['runs'][0]['accuracy']:.2f}" in report.markdown(
        results
    )
    sweep = Path("imdb/sweep/sweep_results.json")
    for family, recipe in make_recipes({}, sweep).items():
        best = json.loads(sweep.read_text())["best"][family]
        assert best == {name: getattr(recipe, name) for name in best}


def keys_of(x):
    if isinstance(x, list):
        return {key for item in x for key in keys_of(item)}
    items = x.items() if isinstance(x, dict) else ()
    return {(name, *below) for name, item in items for below in [(), *keys_of(item)]}


def test_the_json_of_bench_keeps_its_keys_within_a_version(quick_timings):
    sizes = ["--batch", "1", "--n", "8", "--seconds", "0", "--device", "cpu"]
    assert kernels_command(["bench", "--suite", "layer", *sizes, "--json", "now.json"]) == 0
    stored, now = (json.loads(Path(name).read_text()) for name in ("bench.json", "now.json"))
    assert now["format_version"] > stored["format_version"] or keys_of(stored) <= keys_of(now)


def test_the_json_of_bench_opens_whole_in_a_comparison(capsys, quick_timings):
    stored, opened = json.loads(Path("bench.json").read_text()), reports.read("bench.json")
    assert opened["format_version"] == reports.FORMAT_VERSION and keys_of(stored) <= keys_of(opened)
    for was, now in zip(stored["cases"], opened["cases"], strict=True):
        assert was | {"timings": None} == {key: now[key] for key in was} | {"timings": None}
        for old, new in zip(was["timings"], now["timings"], strict=True):
            assert old.items() <= new.items()
    flags = ["--batch", "1", "--n", "8", "--seconds", "0", "--device", "cpu", "--json", "now.json"]
    assert kernels_command(["bench", "--suite", "layer", *flags, "--compare", "bench.json"]) == 0
    output = capsys.readouterr().out
    assert "Compared with" in output and "Only in" not in output
    assert keys_of(stored) <= keys_of(json.loads(Path("now.json").read_text()))
