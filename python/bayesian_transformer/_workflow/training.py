"""The training loop. Each epoch depends on its checkpoint alone, so a resumed run is the same.

A network is the classifier, or any module with its `forward` and `make_optimizer`.
"""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import checkpoints, processes
from bayesian_transformer._workflow.recipe import ClassifierRecipe
from bayesian_transformer._workflow.scoring import device_of, in_batches
from bayesian_transformer._workflow.stopping import Stopping
from bayesian_transformer.hf._predict.inputs import padded
from bayesian_transformer.learned_permutations import LearnedPermutationGenerator

log = logging.getLogger(__name__)
Batch = tuple[Tensor, Tensor | None, Tensor]  # ids, which of them are real, labels

_BATCHES_SORTED_TOGETHER = 100


def batches(texts: Texts, recipe: ClassifierRecipe) -> Iterator[Batch]:
    """An epoch's batches, of like length and in random order, drawn from torch's generator.

    Several processes each take a part of every batch, so that the recipe stays the same.
    """
    texts, size = texts.windows(recipe.window) if recipe.window else texts, recipe.batch_size
    lengths = torch.tensor([len(x) for x in texts.ids])
    groups: list[Tensor] = []
    for pool in torch.randperm(len(lengths)).split(size * _BATCHES_SORTED_TOGETHER):
        groups += pool[lengths[pool].argsort(stable=True)].split(size)
    for index in torch.randperm(len(groups)).tolist():
        rows = groups[index]
        rows = rows[processes.rank() % len(rows) :: processes.count()]
        yield *padded([texts.ids[row] for row in rows.tolist()]), texts.labels[rows]


def make_optimizer(network: Any, recipe: ClassifierRecipe) -> torch.optim.Optimizer:
    if network.embeddings.pairs is not None:
        network.embeddings.pairs.sparse = True  # `step` clips nothing
    keys = ("lr", "embedding_lr", "embedding_eps", "permutation_lr", "bias_lr")
    return network.make_optimizer(**{key: getattr(recipe, key) for key in keys})


def step(network: Any, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    device = device_of(network)
    ids, real, labels = batch
    real = None if real is None else real.to(device)
    loss = network(ids.to(device), real, labels=labels.to(device)).loss
    optimizer.zero_grad()
    loss.backward()
    for group in optimizer.param_groups:
        for table in group["params"] if group.get("by_row") else ():
            processes.average_sparse(table)
    optimizer.step()
    return loss.detach()


def train(
    network: Any,
    texts: Texts,
    recipe: ClassifierRecipe,
    seed: int,
    *,
    title: str,
    validation: Texts | None = None,
    checkpoint: Path | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    stopping: Stopping | None = None,
) -> list[dict[str, float]]:
    """Trains with linearly decaying rates, from `checkpoint` if it exists. A record an epoch."""
    steps = math.ceil(len(texts) / recipe.batch_size)
    optimizer = optimizer or make_optimizer(network, recipe)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps * recipe.epochs)
    parts = {"network": network, "optimizer": optimizer, "schedule": schedule}
    history = checkpoints.restore(checkpoint, parts) if checkpoint and checkpoint.exists() else []
    if 0 < len(history) < recipe.epochs:
        log.info("%s: resuming after epoch %d", title, len(history))
    sparse = [name for name, _ in network.named_parameters() if name == "embeddings.pairs.weight"]
    replica, is_first = processes.replicated(network, sparse), processes.rank() == 0
    for epoch in range(len(history), recipe.epochs):
        if stopping and stopping.is_over(history):
            break
        torch.manual_seed(hash((seed, epoch)))
        label, start = f"{title}, epoch {epoch + 1}/{recipe.epochs}", time.perf_counter()
        network.train()
        losses, quiet = [], None if is_first else True
        for batch in tqdm(batches(texts, recipe), label, steps, False, disable=quiet):
            losses.append(step(replica, optimizer, batch))
            schedule.step()
        record = {"loss": torch.stack(losses).mean().item(), "seconds": time.perf_counter() - start}
        if not math.isfinite(record["loss"]):
            raise DataError(f"{label}: the loss is {record['loss']}; lower the recipe's rates")
        for module in network.modules():
            if isinstance(module, LearnedPermutationGenerator):
                module.anneal_temperature()
                record["hardness"] = module.get_permutation_quality_metrics()["hardness"]
        if validation is not None:
            record |= validate(network, validation)
        if stopping:
            record |= stopping.judge(network, history)
        history.append(record)
        if checkpoint and is_first:
            checkpoints.save(checkpoint, parts, history)
        log.info("%s: %s", label, ", ".join(f"{key} {x:.4g}" for key, x in record.items()))
    return history


def validate(network: Any, texts: Texts) -> dict[str, float]:
    logits = in_batches(network, texts.ids, lambda *batch: network(*batch).logits)
    return {
        "validation_accuracy": (logits.argmax(1) == texts.labels).double().mean().item(),
        "validation_nll": torch.nn.functional.cross_entropy(logits, texts.labels).item(),
    }
