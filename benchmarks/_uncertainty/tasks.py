"""Three small tasks, each with inputs that training never shows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

WIDTH, BATCH = 40, 32
Rows = tuple[Tensor, Tensor]  # inputs and targets


class Finding(NamedTuple):
    """Inputs, and which samples or tokens of them a score should single out. None means errors."""

    rows: Rows
    marked: Tensor | None


class Task(NamedTuple):
    embed: Callable[[], nn.Module]  # makes a module from inputs to (B, n, WIDTH)
    length: int
    outputs: int  # classes; 1 is regression
    by_token: bool
    batch: Callable[[], Rows]
    test: Rows
    findings: dict[str, Finding]


def _beside(familiar: Rows, strange: Rows) -> Finding:
    inputs, targets = (torch.cat(pair) for pair in zip(familiar, strange, strict=True))
    return Finding((inputs, targets), torch.arange(len(inputs)) >= len(familiar[0]))


def digits() -> Task:
    """scikit-learn's 8x8 digits 0 to 6, as 16 patches of 2x2. A third of them are held out."""
    from sklearn.datasets import load_digits

    pixels, classes = (torch.tensor(x) for x in load_digits(return_X_y=True))
    x = (pixels.float() / 8 - 1).view(-1, 4, 2, 4, 2).transpose(2, 3).reshape(-1, 16, 4)
    known = (classes < 7).nonzero()[:, 0]
    held, train = known[torch.randperm(len(known))].tensor_split([len(known) // 3])

    def batch() -> Rows:
        rows = train[torch.randint(len(train), (BATCH,))]
        return x[rows], classes[rows]

    test, others = (x[held], classes[held]), (x[classes >= 7], classes[classes >= 7])
    findings = {"errors": Finding(test, None), "digits 7 to 9": _beside(test, others)}
    return Task(lambda: nn.Linear(4, WIDTH), 16, 7, False, batch, test, findings)


def _waves(count: int, offset: float = 0, frequency: float = 1, amplitude: float = 1) -> Rows:
    steps = frequency * torch.empty(count, 1).uniform_(0.2, 0.6)
    angles = steps * torch.arange(25) + 2 * math.pi * torch.rand(count, 1)
    heights = amplitude * torch.empty(count, 1).uniform_(0.5, 1.5)
    values = offset + heights * angles.sin() + 0.1 * torch.randn(count, 25)
    return values[:, :-1, None], values[:, -1]


def sine() -> Task:
    """The next value after 24 of a noisy sine. The shifted ranges just adjoin those of training."""
    test = _waves(1000)
    shifts = {"offset": 1.0, "frequency": 3.0, "amplitude": 3.0}
    findings = {name: _beside(test, _waves(1000, **{name: x})) for name, x in shifts.items()}
    return Task(lambda: nn.Linear(1, WIDTH), 24, 1, False, lambda: _waves(BATCH), test, findings)


def tagging() -> Task:
    """The 8 states of a random hidden Markov model, from 24 words of 100. 20 more are unseen."""
    states, words, unseen, n = 8, 100, 20, 24
    moves, says = (2 * torch.randn(states, states)).softmax(1), (2.5 * torch.randn(states, words))

    def sample(count: int) -> Rows:
        path = [torch.randint(states, (count,))]
        for _ in range(n - 1):
            path.append(moves[path[-1]].multinomial(1)[:, 0])
        tags = torch.stack(path, dim=1)
        return says.softmax(1)[tags.flatten()].multinomial(1).view(count, n), tags

    test, (text, tags) = sample(500), sample(500)
    swapped = torch.rand(text.shape) < 0.1
    strange = torch.where(swapped, words + torch.randint(unseen, text.shape), text)
    findings = {"errors": Finding(test, None), "unseen words": Finding((strange, tags), swapped)}
    embed = lambda: nn.Embedding(words + unseen, WIDTH)  # noqa: E731
    return Task(embed, n, states, True, lambda: sample(BATCH), test, findings)


TASKS = {"digits": digits, "sine": sine, "tagging": tagging}
