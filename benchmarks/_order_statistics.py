"""Statistics and plot of the order-averaging benchmark.

A `table` is (queries, orders): P(positive) under every order of each query's demonstrations, in
lexicographic order. An estimate is `[value, low, high]`, a 95% bootstrap interval over queries.
"""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayes_kernels._runtime.files import atomic_path
from bayesian_transformer.calibration import expected_calibration_error
from bayesian_transformer.order_averaging._orders import draw_orders

SPREAD_KS = (1, 2, 3, 4, 5, 8, 10, 15, 20)
SENTIMENT_KS = (1, 5, 20)
DESIGNS = {"random": False, "balanced": True}


def averages(table: np.ndarray, shots: int, k: int, balanced: bool, seeds: int) -> np.ndarray:
    """(queries, seeds): what `average_over_orders` returns, with other seeds for every query."""
    column = {order: i for i, order in enumerate(itertools.permutations(range(shots)))}
    columns = [
        [column[order] for order in draw_orders(shots, k, seed, balanced)]
        for seed in range(len(table) * seeds)
    ]
    rows = np.arange(len(table))[:, None, None]
    return table[rows, np.reshape(columns, (len(table), seeds, -1))].mean(-1)


def estimate(values: np.ndarray) -> list[float]:
    """Summarise a statistic's values on `resamples`."""
    return [round(float(x), 4) for x in (values[0], *np.percentile(values[1:], [2.5, 97.5]))]


def resamples(n: int, count: int = 1000) -> np.ndarray:
    """Rows of query indices: the sample itself, then `count` bootstrap samples."""
    return np.vstack([np.arange(n), np.random.default_rng(0).integers(n, size=(count, n))])


def spread(table: np.ndarray, shots: int, seeds: int = 400) -> dict[str, Any]:
    """Root-mean-square distance of the k-order average from the all-order average."""
    ks, n_orders, rows = np.array(SPREAD_KS), table.shape[1], resamples(len(table))
    result: dict[str, Any] = {"shots": shots, "queries": len(table), "k": ks.tolist()}
    rms = {}
    for name, balanced in DESIGNS.items():
        draws = np.stack([averages(table, shots, k, balanced, seeds) for k in SPREAD_KS], axis=1)
        squares = ((draws - table.mean(1)[:, None, None]) ** 2).mean(-1)
        rms[name] = np.sqrt(squares[rows].mean(1))  # (resamples, ks)
        result[name] = {
            "rms": rms[name][0].round(5).tolist(),
            "exponent": estimate(_exponent(ks, rms[name].T)),
        }
    # Distinct orders exhaust a finite set, so their spread falls faster than k^-1/2.
    result["exponent_expected_of_distinct_orders"] = round(
        float(_exponent(ks, np.sqrt((n_orders - ks) / ks))), 4
    )
    ratios = (rms["balanced"] / rms["random"]).T
    result["balanced_over_random"] = {k: estimate(ratios[SPREAD_KS.index(k)]) for k in (shots, 20)}
    return result


def _exponent(ks: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.polyfit(np.log(ks), np.log(values), 1)[0]


def sentiment(table: np.ndarray, labels: np.ndarray, shots: int, seeds: int = 20) -> dict[str, Any]:
    """Each metric, as its mean over seeds, and its paired change from one order."""
    rows = resamples(len(table))
    metrics: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
        "accuracy": lambda p, y: ((p > 0.5) == y[:, None]).mean(),
        "nll": lambda p, y: -np.log(np.where(y[:, None], p, 1 - p)).mean(),
        "ece": _mean_ece,
    }
    draw = partial(averages, table, shots, balanced=False, seeds=seeds)
    positive = {k: draw(k) for k in SENTIMENT_KS}
    flips = (table.max(1) > 0.5) & (table.min(1) <= 0.5)
    result = {
        "shots": shots,
        "queries": len(table),
        "k": SENTIMENT_KS,
        "share_whose_answer_depends_on_order": estimate(flips[rows].mean(1)),
    }
    for name, metric in metrics.items():
        values = np.array([[metric(p[r], labels[r]) for r in rows] for p in positive.values()])
        result[name] = {
            "value": [estimate(v) for v in values],
            "change": [estimate(v - values[0]) for v in values],
        }
    return result


def _mean_ece(positive: np.ndarray, labels: np.ndarray) -> float:
    probs = torch.from_numpy(np.stack([1 - positive.T, positive.T], axis=-1))
    return float(np.mean([expected_calibration_error(p, torch.from_numpy(labels)) for p in probs]))


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    first, *others = figure.subplots(1, 4, width_ratios=[2.2, 1, 1, 1.2])
    _plot_spread(first, report["spread"][0])
    result = report["sentiment"]
    for axes, title in zip(others, ("Accuracy", "NLL", "ECE"), strict=True):
        value, low, high = np.array(result[title.lower()]["value"]).T
        slots = [str(k) for k in result["k"]]
        axes.vlines(slots, low, high)
        axes.plot(slots, value, "o")
        axes.set(title=title, xlabel="Orders averaged, k", xmargin=0.25)
    others[-1].set_title("ECE (biased intervals)")  # Resampling adds noise, and noise adds ECE.
    figure.suptitle(
        f"{report['model']}. Right: {result['shots']} demonstrations, {result['queries']} queries, "
        "random orders, 95% intervals",
        fontsize="medium",
    )
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=90)


def _plot_spread(axes: Any, result: dict[str, Any]) -> None:
    ks = np.array(result["k"])
    for name in DESIGNS:
        label = f"{name}: exponent {result[name]['exponent'][0]:.2f}"
        axes.loglog(ks, result[name]["rms"], "o-", label=label)
    axes.loglog(ks, result["random"]["rms"][0] / np.sqrt(ks), "k:", label="$k^{-1/2}$")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    axes.set(
        title=f"Spread ({result['shots']} demonstrations, {result['queries']} queries)",
        xlabel="Orders averaged, k",
        ylabel="RMS error of P(positive)",
    )
    axes.legend()
