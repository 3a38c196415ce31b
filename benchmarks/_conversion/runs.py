"""One seed's models and figures, and what each way of predicting costs."""

import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import Tensor

from bayes_kernels._tools.bench.measure import interleaved
from bayesian_transformer import calibration, hf
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer.calibration._temperature import fit_to_passes
from benchmarks._conversion.tasks import Task

_BATCH, _PASSES = 16, 5
Logits = Callable[[list[Tensor]], Tensor]  # (N, passes, classes)


def fine_tune(model: Any, task: Task, seed: int) -> None:
    """With `Trainer` and its own optimiser. A seed gives both models the same batches."""

    def collate(rows: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        return task.collate([x for x, _ in rows]) | {"labels": torch.stack([y for _, y in rows])}

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=task.lr,
            num_train_epochs=task.epochs,
            per_device_train_batch_size=_BATCH,
            warmup_steps=task.epochs * len(task.train.labels) // _BATCH // 10,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        rows: Any = list(zip(*task.train, strict=True))
        transformers.Trainer(model, arguments, collate, rows).train()
    model.eval()


def stock_logits(model: Any, task: Task, passes: int) -> Logits:
    """With dropout, if there are several passes. Batches are of like lengths, as in `predict`."""

    @torch.no_grad()
    def logits(rows: list[Tensor]) -> Tensor:
        order = torch.tensor([len(x) for x in rows]).argsort()
        batches = [task.collate([rows[at] for at in part]) for part in order.split(_BATCH)]
        model.train(passes > 1)
        found = [torch.stack([model(**x).logits for _ in range(passes)], 1) for x in batches]
        model.eval()
        return torch.cat(found)[order.argsort()]

    return logits


def auroc(usual: Tensor, strange: Tensor) -> float:
    return float(roc_auc_score([0] * len(usual) + [1] * len(strange), torch.cat([usual, strange])))


def quality(logits: Logits, task: Task) -> dict[str, float]:
    """Every model gets a temperature, fitted in the same way to the same rows."""
    scaler, labels = calibration.TemperatureScaler(), task.test.labels
    fit_to_passes(scaler, logits(task.calibration.inputs), task.calibration.labels)

    def entropy(rows: list[Tensor]) -> Tensor:
        return decompose_uncertainty(scaler(logits(rows)).softmax(2))["total"]

    passes = scaler(logits(task.test.inputs)).softmax(2)
    probs, wrong = passes.mean(1), passes.mean(1).argmax(1) != labels
    return {
        "accuracy": 1 - wrong.double().mean().item(),
        "nll": calibration.negative_log_likelihood(probs, labels),
        "ece": calibration.expected_calibration_error(probs, labels),
        "error_auroc": calibration.error_auroc(decompose_uncertainty(passes)["total"], wrong),
        "range_over_passes": (passes.amax(1) - passes.amin(1)).amax(1).mean().item(),
    } | {f"entropy, {name}": auroc(*map(entropy, sets)) for name, sets in task.shifts.items()}


def distances(model: Any, task: Task, label: str) -> dict[str, float]:
    return {
        f"{label}, {name}": auroc(*(model.predict(rows)["unfamiliarity"] for rows in sets))
        for name, sets in task.shifts.items()
    }


def run(task: Task, seed: int) -> dict[str, dict[str, float]]:
    torch.manual_seed(seed)
    plain = task.source()
    converted = hf.convert(plain)
    for model in (plain, converted):
        fine_tune(model, task, seed)
    dropping = plain
    if task.with_dropout is not None:
        torch.manual_seed(seed)
        fine_tune(dropping := task.with_dropout(), task, seed)
    figures = {
        "unconverted": quality(stock_logits(plain, task, 1), task),
        "mc_dropout": quality(stock_logits(dropping, task, _PASSES), task),
        "converted": quality(lambda rows: converted.predict(rows)["pass_logits"], task),
    }
    figures["converted"] |= distances(converted, task, "distance from fine-tuning")
    # Converted after its training, the plain model is the same function, with the same distance.
    same = hf.convert(plain, k_permutations=1)
    for name, model in (("unconverted", same), ("converted", converted)):
        model.fit_unfamiliarity(task.train.inputs)
        figures[name] |= distances(model, task, "distance")
    return figures


@torch.no_grad()
def costs(task: Task, seconds: float) -> dict[str, float]:
    """Each time over the source's, on one batch. The weights do not matter to it."""
    plain, rows = task.source().eval(), task.test.inputs[:_BATCH]
    converted, batch = hf.convert(plain), task.collate(rows)
    converted.fit_unfamiliarity(rows)
    dropping = stock_logits((task.with_dropout or task.source)(), task, _PASSES)
    works: dict[str, Callable[[], object]] = {
        "source": lambda: plain(**batch),
        "forward": lambda: converted(**batch),
        "predict": lambda: converted.predict(**batch),
        "mc_dropout": lambda: dropping(rows),
    }
    times = interleaved(works, "cpu", seconds)
    return {
        name: statistics.median(a / b for a, b in zip(own, times["source"], strict=True))
        for name, own in times.items()
    } | {"source_seconds": statistics.median(times["source"])}
