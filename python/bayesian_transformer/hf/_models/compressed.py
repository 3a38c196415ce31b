"""The classifier's tables in 8 bits. They give values, and do not learn."""

import torch
from torch import Tensor, nn

from bayesian_transformer._common.wide import WideBuffers
from bayesian_transformer.hf._models.hashing import run_buckets, table_rows

_TOP = 127


class ByteTable(WideBuffers):
    """A code c stands for c·|c| / 127² of its column's largest value.

    Most entries are far below the largest, and even steps would round them to zero.
    """

    codes: Tensor
    largest: Tensor

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.zeros(rows, columns, dtype=torch.int8))
        self.register_buffer("largest", torch.zeros(columns, dtype=torch.float32))

    def fill(self, values: Tensor) -> None:
        values = values.float()
        self.largest.copy_(values.abs().amax(0))
        shares = values.abs().div_(self.largest.clamp(min=torch.finfo(torch.float32).tiny))
        self.codes.copy_(shares.sqrt_().mul_(_TOP).round_().copysign_(values))

    def forward(self, rows: Tensor | None = None) -> Tensor:
        """Those rows' values, or all."""
        codes = self.codes if rows is None else nn.functional.embedding(rows, self.codes)
        values = codes.to(self.largest.dtype)
        return values.mul_(values.abs()).mul_(self.largest / _TOP**2)


class ByteWords(nn.Module):
    """Words that have no row of their own share row 0, which is zero."""

    rows: Tensor

    def __init__(self, vocab_size: int, stored: int, d_model: int) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = vocab_size, d_model
        self.register_buffer("rows", torch.zeros(vocab_size, dtype=torch.int32))
        self.table = ByteTable(stored + 1, d_model)

    def forward(self, ids: Tensor) -> Tensor:
        return self.table(self.rows[ids])


class BytePairs(nn.Module):
    buckets: Tensor

    def __init__(self, n_pairs: int, d_model: int) -> None:
        super().__init__()
        self.register_buffer("buckets", torch.zeros(n_pairs, dtype=torch.int32))
        self.table = ByteTable(n_pairs + 1, d_model)

    def forward(self, ids: Tensor, real: Tensor | None) -> Tensor:
        return self.table(table_rows(self.buckets, run_buckets(ids, real, 2)[1]))
