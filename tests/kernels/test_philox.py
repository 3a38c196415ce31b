"""The one random stream. Parity tests tie each kernel's draws to the same words."""

import pytest
import torch

from bayes_kernels._runtime.philox import draw_key, philox

# Counter, key and result of philox4x32-10, from the file kat_vectors of Random123.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return torch.tensor([int(word, 16) for word in text.split()])


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN_ANSWERS)
def test_known_answers(counter, key, result):
    assert torch.equal(philox(words(key), *words(counter)), words(result))


def test_counters_broadcast():
    key, index = torch.tensor([3, 2**32 - 1]), torch.arange(3)
    grid = philox(key, index[:, None], index[0], index, index[1])
    assert torch.equal(grid[2, 1], philox(key, *torch.tensor([2, 0, 1, 1])))


def test_keys_use_all_32_bits_and_follow_the_generator():
    keys = torch.stack([draw_key(torch.device("cpu")) for _ in range(64)])
    assert 0 <= keys.min() < 2**28 < 2**32 - 2**28 < keys.max() < 2**32
    own = [draw_key(keys.device, torch.Generator().manual_seed(5)) for _ in range(2)]
    assert torch.equal(*own)
