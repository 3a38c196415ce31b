"""The arguments of one call, and its results."""

from typing import NamedTuple

from torch import Tensor


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Layer(NamedTuple):
    in_proj: Affine
    out_proj: Affine
    linear1: Affine
    linear2: Affine
    norm1: Affine
    norm2: Affine
    eps: tuple[float, float]
    gelu: bool  # or else ReLU
    norm_first: bool
    bias: Tensor  # (H, 2R+1)
    key: Tensor  # of the orders, as `draw_orders` takes these four
    logits: Tensor | None
    k: int
    spread: float


class Scoring(NamedTuple):
    state: Tensor
    from_moments: Affine
    from_peaks: Tensor
    norm: Affine
    eps: float
    head: Affine
    log_temperature: Tensor
    token_head: Affine


class Tokens(NamedTuple):
    x: Tensor  # (B, n, d)
    attention: Tensor | None  # the mask, as `permuted_attention` takes it
    real: Tensor | None  # (B, n) boolean
    causal: bool


class Scored(NamedTuple):
    """Those of the samples are (B,), and those of the tokens (B, n)."""

    spread: Tensor
    token_spread: Tensor
    estimate: Tensor
    token_estimate: Tensor
    total: Tensor
    distance: Tensor
    token_total: Tensor
