"""The rows of the comparison, and the runs behind each."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from benchmarks._imdb import metrics
from benchmarks._imdb.recipe import Recipes
from benchmarks._imdb.runs import Run, Scores
from benchmarks._imdb.splits import Splits

LABELS = {
    "bayesian": "Bayesian",
    "sampled": "Bayesian, sampled orders",
    "true_order": "k=1, true order",
    "standard": "Standard",
    "mc_dropout": "Standard, MC dropout",
    "ensemble": "Standard, ensemble",
    "naive_bayes": "Naive Bayes regression",
}
MEMBERS = 5  # of the ensemble, and the passes of MC dropout
STANDARD_FAMILY = ("standard", "mc_dropout", "ensemble")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One row with one seed."""

    seed: int
    test: metrics.Predictions  # calibrated on the validation rows
    temperature: float
    figures: metrics.Figures
    facts: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    recipes: Recipes
    splits: Splits
    seeds: list[int]
    output: Path
    device: str

    def run(self, row: str, seed: int) -> Run:
        standard = row in STANDARD_FAMILY
        recipe = self.recipes["standard" if standard else "bayesian"]
        name = "standard" if standard else row
        return Run(name, seed, recipe, self.splits, self.output / "runs", self.device)

    def members(self) -> list[Run]:
        return [self.run("standard", self.seeds[0] + i) for i in range(MEMBERS)]

    def seeds_of(self, row: str) -> list[int]:
        return self.seeds[:1] if row in ("ensemble", "naive_bayes") else self.seeds

    def outcome(self, row: str, seed: int) -> Outcome:
        if row == "ensemble":
            scores = _pooled([run.scores() for run in self.members()])
        elif row == "mc_dropout":
            scores = self.run(row, seed).dropout_scores(MEMBERS)
        else:
            scores = self.run(row, seed).scores()
        return evaluate(scores, self.splits, seed)


def evaluate(scores: Scores, splits: Splits, seed: int) -> Outcome:
    logits = {split: tensors["pass_logits"] for split, tensors in scores.tensors.items()}
    temperature = metrics.fit_temperature(logits["validation"], splits.validation.labels)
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
    if logits["test"].shape[1] > 1:
        figures["epistemic_error_auroc"] = metrics.auroc(test.uncertainty["epistemic"], test.errors)
    if "layer_uncertainty" in (own := scores.tensors["test"]):
        forward = metrics.predict(own["logits"].unsqueeze(1), test.labels)
        figures["forward_accuracy"] = forward.accuracy()
        figures["forward_error_auroc"] = metrics.auroc(own["layer_uncertainty"], forward.errors)
    return Outcome(
        seed, test, temperature, figures | scores.facts.get("permutations", {}), scores.facts
    )


def _pooled(members: list[Scores]) -> Scores:
    """Each member is a pass."""
    tensors = {
        split: {"pass_logits": torch.cat([m.tensors[split]["pass_logits"] for m in members], 1)}
        for split in members[0].tensors
    }
    return Scores(tensors, {"parameters": sum(m.facts["parameters"] for m in members)})
