"""A tiny classifier, tokenizer and task. Without transformers, importing this skips a test."""

import random

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("sklearn")
tokenizers = pytest.importorskip("tokenizers")
hf = pytest.importorskip("bayesian_transformer.hf")

CUES = ["good", "bad", "odd"]
FILLERS = [f"w{i}" for i in range(20)]
FOREIGN = [f"x{i}" for i in range(10)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *CUES, *FILLERS, *FOREIGN]


def make_model(**settings):
    small = {"vocab_size": len(WORDS), "d_model": 16, "n_heads": 2, "n_positions": 8}
    config = hf.BayesianTransformerConfig(**(small | {"num_labels": 3} | settings))
    return hf.BayesianTransformerForSequenceClassification(config)


def make_tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def make_rows(count, seed=0, classes=3):
    """Texts and labels. A cue word gives the label, but a quarter of the texts have none."""
    rng, texts, labels = random.Random(seed), [], [row % classes for row in range(count)]
    for label in labels:
        words = rng.choices(FILLERS, k=rng.randint(2, 9))
        if rng.random() < 0.75:
            words.insert(rng.randrange(len(words)), CUES[label])
        texts.append(" ".join(words))
    return texts, labels


def make_trainer(model, folder, rows, optimizer=None, callbacks=None, **arguments):
    tokenizer, (texts, labels) = make_tokenizer(), make_rows(rows)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **(quiet | arguments)),
        train_dataset=[{**tokenizer(x), "labels": y} for x, y in zip(texts, labels, strict=True)],
        processing_class=tokenizer,
        optimizers=(optimizer or model.make_optimizer(), None),
        callbacks=callbacks,
    )


def random_ids(*shape):
    return torch.randint(1, len(WORDS), shape)


def ngram_features(texts):
    """Which text has which 1- to 3-gram of those in two texts; and that over its norm among all."""
    sets = [
        {tuple(x[i : i + n].tolist()) for n in (1, 2, 3) for i in range(len(x) - n + 1)}
        for x in texts
    ]
    kept = [gram for gram in set().union(*sets) if sum(gram in one for one in sets) > 1]
    has = torch.tensor([[gram in one for gram in kept] for one in sets]).double()
    return has, has / torch.tensor([[len(one)] for one in sets]).sqrt()
