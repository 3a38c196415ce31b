"""A tokenizer made from the training texts, and texts as token ids."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from bayesian_transformer._data.errors import DataError

_VOCABULARY = 30_000
_FEWEST_TEXTS = 3  # that have a word, for it to be a token: the folder then spells out no rare one
_MARKERS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_CHUNK_CHARACTERS = 1 << 19  # an encoding takes about a hundred bytes a token


def new_tokenizer(texts: Iterable[str]) -> Any:
    """Byte pairs, in lower case. It needs no download, and no script or emoji is unknown to it."""
    rules = Tokenizer(models.BPE())
    rules.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)]
    )
    rules.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.ByteLevel(use_regex=False)]
    )
    rules.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        min_frequency=_FEWEST_TEXTS,
        special_tokens=list(_MARKERS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=24,
        show_progress=False,
    )
    # Merging is quadratic in a word's length, so a long one is cut.
    once = (" ".join(set(re.findall(r"[^\W_]{1,64}|\S", text.lower()))) for text in texts)
    rules.train_from_iterator(once, trainer)
    rules.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return PreTrainedTokenizerFast(tokenizer_object=rules, split_special_tokens=True, **_MARKERS)


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The types depend on the hub's client, and on the file.
        raise DataError(f"cannot load a tokenizer from {name}: {error}") from error
    # For a folder without its files, transformers may make one of the markers alone.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DataError(f"{name} has no tokenizer.json; save the tokenizer beside the model")
    return tokenizer


class Encoder:
    """Cuts and pads nothing, whatever the tokenizer was saved with. `[SEP]` in a text is text."""

    def __init__(self, tokenizer: Any) -> None:
        self._rules = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._rules.no_truncation()
        self._rules.no_padding()
        self._rules.encode_special_tokens = True

    def __call__(self, texts: Sequence[str]) -> list[Tensor]:
        """Each text's int32 ids."""
        ids: list[Tensor] = []
        for chunk in chunks(texts):
            rows = [encoding.ids for encoding in self._rules.encode_batch_fast(chunk)]
            flat = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
            ids += torch.from_numpy(flat).split_with_sizes([len(row) for row in rows])
        return ids


def chunks(texts: Sequence[str]) -> Iterator[list[str]]:
    """Runs of texts that are small enough to handle at once."""
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text) + 32) >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
