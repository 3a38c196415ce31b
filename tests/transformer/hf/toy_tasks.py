"""A class, two labels and a price, all told by cue tokens."""

import torch

from tests.transformer.hf.toy import hf, make_model
from tests.transformer.test_convert import biased

TOPIC = {"name": "topic", "kind": "class", "labels": ["a", "b", "c"]}
TAGS = {"name": "tags", "kind": "labels", "labels": ["x", "y"]}
PRICE = {"name": "price", "kind": "number", "labels": []}
ALL = [TOPIC, TAGS, PRICE]
COLUMNS = {"topic": [0], "tags": [1, 2], "price": [3]}
NOISY = 14  # the token of the texts whose price is hard to tell
STILL = {"dropout": 0.0, "word_dropout": 0.0, "permutation_spread": 0.0}
MODELS = {
    "classifier": lambda: make_model(permutation_spread=2.0),
    "bert": biased,
    "distilbert": lambda: biased("DistilBert"),
}


def make_rows(count, tasks=ALL):
    """Ids, and the table of labels. A twentieth of the classes and labels are drawn afresh."""
    topic, (x, y, dear, noisy) = torch.randint(3, (count,)), torch.randint(2, (4, count))
    cues = [4 + topic, 7 + x, 9 + y, 11 + dear, NOISY - 1 + noisy]
    ids = torch.stack([torch.full((count,), 2), *cues, *torch.randint(15, 30, (2, count))], 1)
    price = 3e9 + 1000 * dear.double() + (20 + 280 * noisy) * torch.randn(count).double()
    table = torch.stack([topic, x, y, price], 1)
    redrawn = torch.rand(count) < 0.05
    table[redrawn, :3] = table[torch.randperm(count)][redrawn, :3]
    return ids, table[:, [at for task in tasks for at in COLUMNS[task["name"]]]]


def with_tasks(model, tasks=ALL):
    """In `eval()`, with a head whose deviations vary."""
    hf.for_tasks(model, tasks, make_rows(50, tasks)[1])
    for weight in model.classifier.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model.eval()
