"""The report's pictures."""

from pathlib import Path
from typing import Any

from bayes_kernels._runtime.files import atomic_path
from bayesian_transformer import calibration
from benchmarks._imdb.metrics import Predictions
from benchmarks._imdb.study import LABELS

_PANELS = {
    "accuracy": ("Test accuracy, %", 100),
    "nll": ("NLL (lower is better)", 1),
    "ece": ("ECE (lower is better)", 1),
    "error_auroc": ("Error AUROC", 1),
}
_HUES = ("blue", "cyan", "green", "olive", "brown", "pink", "orange", "red", "purple", "gray")
_COLOURS = dict(zip(LABELS, [*(f"tab:{hue}" for hue in _HUES), "black"], strict=True))


def draw_all(results: dict[str, Any], first: dict[str, Predictions], output: Path) -> None:
    """`first` holds each row's predictions with the first seed."""
    figures = {
        "benchmark_comparison": _comparison(results["models"]),
        "speedup_analysis": _times(results["timing"]),
        "reliability": _reliability(first),
        "risk_coverage": _risk_coverage(first),
    }
    for name, figure in figures.items():
        with atomic_path(output / f"{name}.png") as path:
            figure.savefig(path, dpi=100)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _comparison(models: dict[str, Any]) -> Any:
    figure = _figure(12, 1.4 + 0.35 * len(models))
    axes = figure.subplots(1, len(_PANELS), sharey=True)
    for ax, (key, (title, scale)) in zip(axes, _PANELS.items(), strict=True):
        for y, (row, model) in enumerate(models.items()):
            if (found := model["summary"].get(key)) is None:
                continue
            each = [scale * run[key] for run in model["runs"]]
            ax.plot(each, [y] * len(each), "o", color=_COLOURS[row], alpha=0.5)
            ax.plot(scale * found["mean"], y, "|", color="black", markersize=14)
        ax.set(xlabel=title, ylim=(len(models) - 0.5, -0.5))
        ax.locator_params(axis="x", nbins=4)
        ax.grid(alpha=0.3)
    axes[0].set_yticks(range(len(models)), [LABELS[row] for row in models])
    figure.suptitle("Each run (dots) and their mean (bar)")
    return figure


def _times(timing: dict[str, dict[str, Any]]) -> Any:
    figure = _figure(12, 1.6 + 0.3 * len(timing["inference"]))
    titles = {"epoch": "A training epoch, seconds", "inference": "The test set, seconds"}
    for ax, (kind, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for y, (key, x) in enumerate(timing[kind].items()):
            bar = ax.barh(y, x["seconds"], color=_COLOURS[key.split("/")[0]])
            if "over_standard" in x:
                ax.bar_label(bar, [f"{x['over_standard']:.2f}x"], padding=3)
        parts = (key.partition("/") for key in timing[kind])
        names = [LABELS[row] + (f" ({call})" if call else "") for row, _, call in parts]
        ax.set_yticks(range(len(names)), names)
        ax.set_xlabel(title)
        ax.invert_yaxis()
        ax.margins(x=0.15)
    figure.suptitle("Time, and its ratio to the standard model's (lower is better)")
    return figure


def _reliability(first: dict[str, Predictions]) -> Any:
    figure = _figure(7, 5.5)
    ax = figure.subplots()
    shown = [row for row in ("bayesian", "standard") if row in first] or list(first)[:2]
    ax.set_prop_cycle(color=[_COLOURS[row] for row in shown])
    for row in shown:
        calibration.plot_reliability(first[row].probs, first[row].labels, ax=ax, label=LABELS[row])
    ax.set_title("After temperature scaling, first seed")
    return figure


def _risk_coverage(first: dict[str, Predictions]) -> Any:
    figure = _figure(7, 5)
    ax = figure.subplots()
    ax.set_prop_cycle(color=[_COLOURS[row] for row in first])
    for row, p in first.items():
        calibration.plot_risk_coverage(p.uncertainty["total"], p.errors, ax=ax, label=LABELS[row])
    ax.set_title("Abstaining by total uncertainty, first seed")
    return figure
