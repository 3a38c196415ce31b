"""One model trained with one seed, and a folder that keeps each stage once it is done."""

import dataclasses
import functools
import hashlib
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

import bayes_kernels
import bayesian_transformer
from bayes_kernels._runtime.build import SOURCES
from bayes_kernels._runtime.files import atomic_path
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import training
from benchmarks._imdb import naive_bayes, networks, ngrams
from benchmarks._imdb.recipe import Recipe
from benchmarks._imdb.splits import Splits

log = logging.getLogger("imdb")

_FORMAT_VERSION = 1
_SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".cu", ".cuh")
_ROWS_A_TICK = 2500  # of the progress bar


@dataclasses.dataclass(frozen=True)
class Scores:
    """`tensors["test"]["pass_logits"]` and the like, uncalibrated, and facts about the run."""

    tensors: dict[str, dict[str, Tensor]]
    facts: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    seed: int
    recipe: Recipe
    splits: Splits
    root: Path  # of all runs
    device: str = "cpu"
    reuse: bool = False  # whether the run of other code, or of another device, will do

    @property
    def title(self) -> str:
        return f"{self.name}, seed {self.seed}"

    @functools.cached_property
    def folder(self) -> Path:
        """Named after all that decides the result, so that other settings never resume it."""
        corpus = self.splits.corpus
        inputs = json.dumps([self.recipe.settings(), corpus.fingerprint, corpus.classes])
        digest = hashlib.sha256(inputs.encode()).hexdigest()[:8]
        stem = f"{self.name}-seed{self.seed}-{digest}"
        own = self.root / f"{stem}-{torch.device(self.device).type}-{_code_digest()}"
        if self.reuse and not own.exists():
            return max(self.root.glob(f"{stem}*"), key=lambda x: x.stat().st_mtime, default=own)
        return own

    def untrained(self, texts: Texts) -> Any:
        corpus = self.splits.corpus
        return networks.build(self.name, self.recipe, corpus, texts.ids, self.seed, self.device)

    def trained(self) -> tuple[Any, list[dict[str, float]]]:
        """The network and its epochs' records. It trains only what no checkpoint holds."""
        splits = self.splits
        network = self.untrained(splits.train)
        with self._lock("training"):
            history = training.train(
                network,
                splits.train,
                self.recipe,
                self.seed,
                title=self.title,
                validation=splits.validation,
                checkpoint=self.folder / "checkpoint.pt",
            )
        if self.name != "standard":
            network.fit_unfamiliarity(splits.train.ids)
        return network.eval(), history

    def scores(self) -> Scores:
        if self.name == "naive_bayes":
            return self.kept("scores", lambda: Scores(*naive_bayes.fit_and_score(self.splits)))
        if self.name == "ngrams":
            return self.kept("scores", lambda: Scores(*ngrams.fit_and_score(self.splits)))
        return self.kept("scores", lambda: self._score(networks.score))

    def dropout_scores(self, passes: int) -> Scores:
        def score(network: Any, texts: list[Tensor]) -> dict[str, Tensor]:
            return {"pass_logits": networks.dropout_passes(network, texts, passes)}

        return self.kept(f"dropout{passes}", lambda: self._score(score))

    def _score(self, score: Callable[[Any, list[Tensor]], dict[str, Tensor]]) -> Scores:
        network, history = self.trained()
        torch.manual_seed(self.seed)
        tensors, start = {}, time.perf_counter()
        for split, texts in self.splits.scored().items():
            log.info("%s: scoring %d %s rows", self.title, len(texts), split)
            starts = tqdm(range(0, len(texts), _ROWS_A_TICK), leave=False, disable=None)
            parts = [score(network, texts.ids[at : at + _ROWS_A_TICK]) for at in starts]
            tensors[split] = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        facts = {
            "parameters": sum(p.numel() for p in network.parameters()),
            "epochs": history,
            "scoring_seconds": time.perf_counter() - start,
            "threads": torch.get_num_threads(),
        }
        return Scores(tensors, facts | networks.permutation_facts(network))

    def kept(self, stage: str, compute: Callable[[], Scores]) -> Scores:
        """The result of `compute`, which is called only if the folder lacks it."""
        path = self.folder / f"{stage}.safetensors"
        with self._lock(stage):
            if not path.exists():
                _write(path, compute())
        return _read(path)

    def _lock(self, stage: str) -> FileLock:
        """Processes may share an output folder: one does the work, and the others read it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / f".{stage}.lock")


@functools.cache
def _code_digest() -> str:
    """Of torch's version, and of every source that can change a run."""
    digest = hashlib.sha256(torch.__version__.encode())
    packages = (Path(x.__file__ or "").parent for x in (bayes_kernels, bayesian_transformer))
    for folder in (*packages, SOURCES, Path(__file__).parent):
        for path in sorted(x for x in folder.rglob("*") if x.suffix in _SOURCE_SUFFIXES):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _write(path: Path, scores: Scores) -> None:
    flat = {
        f"{split}/{name}": x.contiguous()
        for split, tensors in scores.tensors.items()
        for name, x in tensors.items()
    }
    notes = {"format_version": str(_FORMAT_VERSION), "facts": json.dumps(scores.facts)}
    with atomic_path(path) as temporary:
        temporary.write_bytes(save(flat, notes))


def _read(path: Path) -> Scores:
    tensors: dict[str, dict[str, Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            notes = file.metadata()
            if int(notes["format_version"]) > _FORMAT_VERSION:
                raise ValueError(f"its format version, {notes['format_version']}, is too new")
            for key in file.keys():  # noqa: SIM118  (it is no dict)
                split, name = key.split("/")
                tensors.setdefault(split, {})[name] = file.get_tensor(key)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"cannot read {path} ({error}); delete it to score again") from error
    return Scores(tensors, json.loads(notes["facts"]))
