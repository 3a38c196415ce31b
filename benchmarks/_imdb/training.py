"""The training recipe."""

import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

from bayesian_transformer.hf import TemperatureAnnealingCallback
from benchmarks._imdb.data import Texts

BATCH_SIZE = 32


def train(model: Any, texts: Texts, epochs: int, seed: int) -> None:
    """The model's own optimiser, decaying linearly, on batches of like length."""
    pairs = zip(texts.ids, texts.labels, strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            num_train_epochs=epochs,
            per_device_train_batch_size=BATCH_SIZE,
            train_sampling_strategy="group_by_length",
            max_grad_norm=0.0,
            logging_steps=100,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
            seed=seed,
        )
        Trainer(
            model,
            arguments,
            data_collator=_collate,
            train_dataset=[{"input_ids": ids, "labels": label} for ids, label in pairs],
            optimizers=(model.make_optimizer(), None),
            callbacks=[TemperatureAnnealingCallback()],
        ).train()


def _collate(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    ids = [row["input_ids"] for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], batch_first=True),
        "labels": torch.stack([row["labels"] for row in rows]),
    }
