"""The rows of the comparison, and the runs behind each."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks._imdb import metrics, networks, ngrams
from benchmarks._imdb.recipe import PLAIN, Recipes
from benchmarks._imdb.runs import Run, Scores
from benchmarks._imdb.splits import Splits

LABELS = {
    "bayesian": "Bayesian",
    "sampled": "Bayesian, sampled orders",
    "true_order": "k=1, true order",
    "plain": "Bayesian, neither addition",
    "pairs": "Bayesian, pairs only",
    "adversarial": "Bayesian, adversarial only",
    "standard": "Standard",
    "mc_dropout": "Standard, MC dropout",
    "ensemble": "Standard, ensemble",
    "ngrams": "Token n-grams alone",
    "naive_bayes": "Naive Bayes regression on words",
}
MEMBERS = 5  # of the ensemble, and the passes of MC dropout
STANDARD_FAMILY = ("standard", "mc_dropout", "ensemble")
REGRESSIONS = ("ngrams", "naive_bayes")
# How a row's recipe differs from its family's.
_PARTS: dict[str, dict[str, Any]] = {
    "plain": PLAIN,
    "pairs": {key: x for key, x in PLAIN.items() if key != "max_pairs"},
    "adversarial": {"max_pairs": 0},
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One row with one seed."""

    seed: int
    test: metrics.Predictions  # calibrated on the validation rows
    temperature: float
    mix: Tensor | None  # the factors on the transformer's logits and on the n-grams'
    figures: metrics.Figures
    facts: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    recipes: Recipes
    splits: Splits
    seeds: list[int]
    output: Path
    device: str
    other_runs: int | None = None  # the most seeds of a row other than the two families' own
    reuse: bool = False

    def run(self, row: str, seed: int) -> Run:
        standard = row in STANDARD_FAMILY
        recipe = self.recipes["standard" if standard else "bayesian"]
        changes = dict(_PARTS.get(row, {}))
        for key in ("epochs", "train_length"):  # A smaller recipe, such as the quick one, stays so.
            if key in changes:
                changes[key] = min(changes[key], getattr(recipe, key))
        recipe, splits = recipe.with_changes(changes), self.splits
        splits = dataclasses.replace(splits, train=splits.train.truncated(recipe.train_length))
        name = "standard" if standard else row
        return Run(name, seed, recipe, splits, self.output / "runs", self.device, self.reuse)

    def members(self) -> list[Run]:
        return [self.run("standard", self.seeds[0] + i) for i in range(MEMBERS)]

    def seeds_of(self, row: str) -> list[int]:
        if row in ("ensemble", *REGRESSIONS):
            return self.seeds[:1]
        return self.seeds if row in self.recipes else self.seeds[: self.other_runs]

    def of_ngrams(self, row: str) -> Scores | None:
        """What the row mixes in. No seed changes it."""
        if row in REGRESSIONS or not self.run(row, 0).recipe.ngrams:
            return None
        return self.run("ngrams", self.seeds[0]).scores()

    def finished(self, row: str, seed: int) -> Any:
        """The trained network, with any n-grams, as a user would have it."""
        network, added = self.run(row, seed).trained()[0], self.of_ngrams(row)
        if added is None or (mix := self.outcome(row, seed).mix) is None:
            return network
        return networks.with_ngrams(network, ngrams.restored(added.tensors["model"]), mix)

    def outcome(self, row: str, seed: int) -> Outcome:
        if row == "ensemble":
            scores = _pooled([run.scores() for run in self.members()])
        elif row == "mc_dropout":
            scores = self.run(row, seed).dropout_scores(MEMBERS)
        else:
            scores = self.run(row, seed).scores()
        return evaluate(scores, self.of_ngrams(row), self.splits, seed)


def evaluate(scores: Scores, of_ngrams: Scores | None, splits: Splits, seed: int) -> Outcome:
    logits, mix, labels = _logits(scores, splits), None, splits.validation.labels
    temperature = metrics.fit_temperature(logits["validation"], labels)
    alone = metrics.figures(metrics.predict(logits["test"], splits.test.labels, temperature))
    if of_ngrams is not None:
        logits, mix = ngrams.mixed(logits, _logits(of_ngrams, splits), labels)
        temperature = metrics.fit_temperature(logits["validation"], labels)
    seen, validation, test = (
        metrics.predict(logits[split], texts.labels, temperature)
        for split, texts in splits.scored().items()
    )
    figures = metrics.figures(test) | {
        "train_accuracy": seen.accuracy(),
        "validation_accuracy": validation.accuracy(),
        "generalisation_gap": seen.accuracy() - test.accuracy(),
        "uncalibrated_ece": metrics.predict(logits["test"], test.labels).ece(),
    }
    if of_ngrams is not None:
        figures |= {f"alone_{key}": alone[key] for key in ("accuracy", "nll", "error_auroc")}
    if logits["test"].shape[1] > 1:
        figures["epistemic_error_auroc"] = metrics.auroc(test.uncertainty["epistemic"], test.errors)
    if "layer_uncertainty" in (own := scores.tensors["test"]):
        forward = metrics.predict(own["logits"].unsqueeze(1), test.labels)
        figures["forward_accuracy"] = forward.accuracy()
        figures["forward_error_auroc"] = metrics.auroc(own["layer_uncertainty"], forward.errors)
    figures |= scores.facts.get("permutations", {})
    return Outcome(seed, test, temperature, mix, figures, scores.facts)


def _logits(scores: Scores, splits: Splits) -> dict[str, Tensor]:
    return {split: scores.tensors[split]["pass_logits"] for split in splits.scored()}


def _pooled(members: list[Scores]) -> Scores:
    """Each member is a pass."""
    tensors = {
        split: {"pass_logits": torch.cat([m.tensors[split]["pass_logits"] for m in members], 1)}
        for split in members[0].tensors
    }
    return Scores(tensors, {"parameters": sum(m.facts["parameters"] for m in members)})
