"""How well the layer's score finds errors and strange input, beside the usual alternatives."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayes_kernels._tools import info
from bayesian_transformer.calibration import error_auroc
from benchmarks._uncertainty import models
from benchmarks._uncertainty.tasks import TASKS, Task

MEMBERS = 5  # of the ensemble, and the passes of MC dropout
LABELS = {
    "bayesian": "The layer's score",
    "spread": "Its spread over passes",
    "true_order": "One pass in the true order",
    "pytorch": "PyTorch's layer, same distance",
    "mc_dropout": "PyTorch's layer, MC dropout",
    "ensemble": "PyTorch's layer, ensemble",
}
Scored = dict[str, tuple[Tensor, Tensor]]  # by method: outputs, and a score for each of them


def pooled(outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean prediction, scored by its entropy, or for regression by the members' variance."""
    stacked = torch.stack(outputs)
    if stacked.shape[-1] == 1:
        return stacked.mean(0), stacked.var(0)[..., 0]
    probs = stacked.softmax(-1).mean(0)
    return probs.log(), torch.special.entr(probs).sum(-1)


@torch.no_grad()
def score(ours: dict[str, models.Model], members: list[models.Model], inputs: Tensor) -> Scored:
    found = {}
    for kind, model in (ours | {"pytorch": members[0]}).items():
        scores = model.scores(inputs)
        found[kind] = model(inputs), scores["score"]
        if kind == "bayesian":
            found["spread"] = found[kind][0], scores["spread"]
    members[0].layers.train()
    found["mc_dropout"] = pooled([members[0](inputs) for _ in range(MEMBERS)])
    members[0].eval()
    return found | {"ensemble": pooled([member(inputs) for member in members])}


def run(task: Task, steps: int) -> dict[str, dict[str, float]]:
    """By figure, and then by method. The figures are AUROCs, apart from the first two."""
    ours = {kind: models.trained(task, kind, steps) for kind in ("bayesian", "true_order")}
    members = [models.trained(task, "pytorch", steps) for _ in range(MEMBERS)]
    scored = score(ours, members, task.test[0])
    figures = {
        "loss": {name: models.loss(x[0], task.test[1]).item() for name, x in scored.items()},
        "share above 1": {name: (scored[name][1] > 1).double().mean().item() for name in ours},
    }
    for name, ((inputs, targets), marked) in task.findings.items():
        figures[name] = {}
        for method, (outputs, scores) in score(ours, members, inputs).items():
            wanted = outputs.argmax(-1) != targets if marked is None else marked
            figures[name][method] = error_auroc(scores.flatten(), wanted.flatten())
    return figures


def table(tasks: dict[str, list[dict[str, Any]]]) -> str:
    """Means and deviations over the seeds."""
    rows = [["Task", "Figure", *LABELS.values()], ["---"] * (2 + len(LABELS))]
    for task, runs in tasks.items():
        for figure, methods in runs[0].items():
            values = [[x[figure][name] for x in runs] if name in methods else [] for name in LABELS]
            cells = [
                f"{statistics.fmean(x):.3f} ± {statistics.pstdev(x):.3f}" if x else ""
                for x in values
            ]
            rows.append([task, figure, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5, help="each draws its own data and models")
    parser.add_argument("--steps", type=int, default=models.STEPS)
    parser.add_argument("--json", type=Path, help="a file for every run's figures")
    args = parser.parse_args(argv)
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be 1 or more")
    tasks: dict[str, list[dict[str, Any]]] = {name: [] for name in args.tasks}
    for name, runs in tasks.items():
        for seed in range(args.seeds):
            print(f"{name}, seed {seed}", file=sys.stderr)
            torch.manual_seed(seed)
            runs.append(run(TASKS[name](), args.steps))
    print(table(tasks))
    if args.json:
        about = {"format_version": 1, "machine": info.machine("cpu"), "steps": args.steps}
        write_json(args.json, about | {"tasks": tasks})


if __name__ == "__main__":
    main()
