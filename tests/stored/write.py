"""Writes a tiny file of each stored format, with its outputs, as an archive for test_stored.py.

Run it at a release that changes a format, and name the archive after that commit:

    python -m tests.stored.write tests/stored/COMMIT.zip

An archive is never written again: it stands for what users of that release have on disk.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from bayes_kernels.__main__ import main as kernels_command
from bayesian_transformer import BayesianEncoderLayer, BayesianExpectationTransformerLayer
from bayesian_transformer.calibration import TemperatureScaler
from tests.transformer.hf import toy

SMALL = {"d_model": 8, "n_heads": 2, "d_ff": 12, "radius": 2, "permutation_spread": 1.5}
LAYERS = {
    "learned": lambda: BayesianExpectationTransformerLayer(SMALL | {"n_positions": 8}),
    "sampled": lambda: BayesianExpectationTransformerLayer(
        SMALL | {"use_learned_permutations": False}
    ),
    "uniform": lambda: BayesianExpectationTransformerLayer(
        SMALL | {"use_learned_permutations": False, "permutation_spread": float("inf")}
    ),
    "drop_in": lambda: BayesianEncoderLayer(
        8, 2, 12, activation="gelu", batch_first=True, norm_first=True, n_positions=16
    ),
}
CONVERTED = {
    "bert": ("Bert", "ForSequenceClassification", {}),
    "distilbert": (
        "DistilBert",
        "ForTokenClassification",
        {"use_learned_permutations": True, "n_positions": 4},
    ),
}
IMDB = ["--data", "imdb/data", "--tokenizer", "imdb/tokenizer", "--recipe", "imdb/recipe.json"]


def layer_outputs(layer, x, real):
    if isinstance(layer, BayesianEncoderLayer):
        return {"padded": layer(x, None, ~real), "full": layer(x)}
    return {"padded": layer(x, real, True, True, True), "full": layer(x, None, True)}


def shaken(model):
    """So that a weight that does not load shows."""
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


@torch.no_grad()
def write_layers():
    x, real = torch.randn(3, 21, 8), torch.rand(3, 21) < torch.tensor([[2], [0.6], [0.2]])
    for name, make in LAYERS.items():
        layer = shaken(make())
        layer.anneal_temperature()
        torch.save(layer.state_dict(), f"{name}.pt")
        save_file(layer.state_dict(), f"{name}.safetensors")
        torch.save([x, real, layer_outputs(layer, x, real)], f"{name}.outputs.pt")
    logits = 3 * torch.randn(50, 3)
    scaler = TemperatureScaler().fit(logits, (logits / 2).softmax(1).multinomial(1)[:, 0])
    torch.save(scaler.state_dict(), "scaler.pt")
    torch.save([logits, scaler(logits)], "scaler.outputs.pt")


def write_classifier():
    model, tokenizer = toy.make_model(n_layers=2, permutation_spread=1.0), toy.make_tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        toy.make_trainer(model, scratch, rows=1200, num_train_epochs=1).train()
    texts, labels = toy.make_rows(600, seed=1)
    model.fit_unfamiliarity(**tokenizer(texts))
    model.calibrate(**tokenizer(texts[:300]), labels=labels[:300])
    model.fit_review_threshold(**tokenizer(texts[300:]), labels=labels[300:], max_error_rate=0.1)
    model.eval().save_pretrained("classifier")
    batch = dict(tokenizer([*texts[:11], "x1 x2 w3"], padding=True, return_tensors="pt"))
    outputs = {"forward": model(**batch).logits.detach(), "predict": model.predict(**batch)}
    torch.save([batch, outputs, list(model.review_threshold)], "classifier.outputs.pt")


@torch.no_grad()
def write_converted():
    mask = torch.tensor([[1] * 9, [1] * 5 + [0] * 4, [0] * 3 + [1] * 6])
    batch = {"input_ids": torch.randint(1, 30, mask.shape), "attention_mask": mask}
    sizes = {"vocab_size": 30, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"max_position_embeddings": 16, "num_labels": 3}
    for name, (family, head, settings) in CONVERTED.items():
        wide = {"intermediate_size" if family == "Bert" else "hidden_dim": 12}
        config = getattr(toy.transformers, f"{family}Config")(**sizes, **wide)
        source = getattr(toy.transformers, family + head)(config)
        model = shaken(toy.hf.convert(source, permutation_spread=2.0, radius=2, **settings))
        model.calibrator.temperature.fill_(1.7)
        model.save_pretrained(name)
        outputs = {
            "forward": model(**batch).logits,
            "passes": model.passes(**batch, branch_layers=2)["logits"],
            "predict": model.predict(**batch),
        }
        torch.save([batch, outputs], f"{name}.outputs.pt")


def write_benchmarks():
    import datasets

    from benchmarks import benchmark_transformer_comparison, hyperparameter_sweep

    toy.make_tokenizer().save_pretrained("imdb/tokenizer")
    for seed, (split, count) in enumerate({"train": 400, "test": 30}.items()):
        rows = [{"text": x, "label": y} for x, y in zip(*toy.make_rows(count, seed), strict=True)]
        datasets.Dataset.from_list(rows).to_parquet(f"imdb/data/{split}.parquet")
    recipe = {"d_model": 8, "n_heads": 2, "k_permutations": 2, "epochs": 2, "lr": 0.01}
    Path("imdb/recipe.json").write_text(json.dumps(recipe | {"validation_share": 0.25}))
    benchmark_transformer_comparison.main([*IMDB, "--output", "imdb/out"])
    hyperparameter_sweep.main([*IMDB, "--output", "imdb/sweep", "--trials", "1"])
    for pattern in ("*.png", "*.log", ".*lock"):
        for path in list(Path("imdb").rglob(pattern)):
            path.unlink()
    sizes = ["--batch", "1", "--n", "8", "--seconds", "0"]
    kernels_command(["bench", "--suite", "layer", *sizes, "--json", "bench.json"])


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    if archive.exists():
        sys.exit(f"error: {archive.name} exists, and must stay as it is")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for write in (write_layers, write_classifier, write_converted, write_benchmarks):
            torch.manual_seed(0)
            write()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
