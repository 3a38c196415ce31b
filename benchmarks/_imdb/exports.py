"""What a user takes away from a row's first seed: its predictions and its model."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow
from safetensors.torch import save_file

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.writing import write_table
from benchmarks._imdb import networks
from benchmarks._imdb.standard import StandardClassifier
from benchmarks._imdb.study import LABELS, Outcome, Study


def export(study: Study, row: str, outcome: Outcome) -> None:
    test, classes = outcome.test, study.splits.corpus.classes
    confidence, predicted = test.probs.max(1)
    columns = {
        "row": study.splits.test_rows,
        "label": [classes[index] for index in test.labels.tolist()],
        "prediction": [classes[index] for index in predicted.tolist()],
        "confidence": confidence.tolist(),
        **{f"{name}_uncertainty": x.tolist() for name, x in test.uncertainty.items()},
    }
    write_table(study.output / f"predictions_{row}.csv", [pyarrow.record_batch(columns)])
    if row in networks.NAMES:
        _save_model(study, row, outcome)


def of_other_rows(output: Path, rows: list[str]) -> list[str]:
    """The exports in `output` that a run of `rows` does not replace."""
    others = (row for row in LABELS if row not in rows)
    names = (name for row in others for name in (f"predictions_{row}.csv", f"model_{row}"))
    return [name for name in names if (output / name).exists()]


def _write_model(network: Any, temperature: float, folder: Path) -> None:
    if isinstance(network, StandardClassifier):
        notes = {"format_version": "2", "temperature": str(temperature)}
        save_file(network.state_dict(), folder / "model.safetensors", notes)
    else:
        network.calibrator.temperature.fill_(temperature)
        network.save_pretrained(folder)


def _save_model(study: Study, row: str, outcome: Outcome) -> None:
    network, folder = study.finished(row, outcome.seed), study.output / f"model_{row}"
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as draft:
        try:
            _write_model(network, outcome.temperature, Path(draft))
            study.splits.corpus.tokenizer.save_pretrained(draft)
        except Exception as error:  # The libraries in Rust raise their own kinds on a full disk.
            raise DataError(f"cannot write {folder}: {error}") from error
        for path in Path(draft).iterdir():
            path.replace(folder / path.name)
