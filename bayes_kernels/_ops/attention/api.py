"""The public function."""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from bayes_kernels._ops.attention import reference
from bayes_kernels._ops.attention.checks import check_options
from bayes_kernels._ops.attention.op import ATTENTION
from bayes_kernels._ops.attention.problem import Problem, split_sums
from bayes_kernels._runtime.checks import check_dense
from bayes_kernels._runtime.philox import draw_key


@overload
def permuted_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, bias: Tensor,
    attn_mask: Tensor | None = ..., dropout_p: float = ..., is_causal: bool = ..., *,
    scale: float | None = ..., reduce: Literal["mean", "none"] = ...,
    relaxed: Tensor | None = ..., ranks: Tensor | None = ..., query_mask: Tensor | None = ...,
    backend: str | None = ...,
) -> Tensor: ...  # fmt: skip


@overload
def permuted_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, bias: Tensor,
    attn_mask: Tensor | None = ..., dropout_p: float = ..., is_causal: bool = ..., *,
    scale: float | None = ..., reduce: Literal["mean_var"],
    relaxed: Tensor | None = ..., ranks: Tensor | None = ..., query_mask: Tensor | None = ...,
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


def permuted_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    bias: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    reduce: str = "mean",
    relaxed: Tensor | None = None,
    ranks: Tensor | None = None,
    query_mask: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Self-attention with a relative-position bias, under k orders of the tokens.

    Pass m is `softmax_j(scale * q_i . k_j + bias[h, R + slot_j - slot_i] + mask[i, j]) @ value`,
    where `slot = positions[m]`. A query with nothing to attend to gives zeros.

    Args:
        query, key, value: (B, H, n, d), of one floating dtype.
        positions: (k, n) or (k, B, n) integers. `positions[m, i]` is token i's slot in pass m.
        bias: (H, 2R+1). Offsets beyond R get none.
        attn_mask, dropout_p, is_causal, scale: as in `scaled_dot_product_attention`, in the
            original token order. A mask and `is_causal` may be combined. The passes share one
            dropout mask. With a (B, 1, 1, n) mask, padded keys cost no work.
        reduce: "mean" gives (B, H, n, d); "mean_var" gives that and the population variance over
            the passes, in at least fp32; "none" gives (k, B, H, n, d).
        relaxed: (k, N, N), whose values are unused. Entry `[m, ranks[i] % N, ranks[j] % N]`
            receives the derivative for putting token i in token j's slot, within each block of
            N ranks.
        ranks: (B, n), numbering each sample's real tokens, with -1 for padding. Default 0...n-1.
        query_mask: (B, n) boolean. Where it is False the results are zero, no gradient flows
            from them, and the query may hold anything. Those rows are skipped.
        backend: None for the fastest that fits, or the name of one, which never falls back.
    """
    problem = _problem(
        query, key, value, positions, bias, attn_mask, dropout_p, is_causal, scale, reduce,
        relaxed, ranks, query_mask,
    )  # fmt: skip
    out, var = ATTENTION(problem, backend)
    return (out, var) if reduce == "mean_var" else out


def _problem(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, bias: Tensor,
    attn_mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None, reduce: str,
    relaxed: Tensor | None, ranks: Tensor | None, query_mask: Tensor | None,
) -> Problem:  # fmt: skip
    check_dense(
        {"query": query, "key": key, "value": value, "positions": positions, "bias": bias},
        {"attn_mask": attn_mask, "relaxed": relaxed, "ranks": ranks, "query_mask": query_mask},
    )
    check_options(dropout_p, scale, reduce)
    head_size = max(query.shape[-1], 1) if query.dim() else 1  # the op refuses a bad shape
    problem = Problem(
        _autocast(query),
        _autocast(key),
        _autocast(value),
        bias,
        relaxed,
        positions,
        ranks,
        None if attn_mask is None else _autocast(attn_mask),
        query_mask,
        draw_key(query.device) if dropout_p > 0 else None,
        float(dropout_p),
        bool(is_causal),
        float(head_size**-0.5 if scale is None else scale),
        reduce,
    )
    if relaxed is not None and not torch.is_grad_enabled():
        return ATTENTION.checked(problem)._replace(relaxed=None, ranks=None)
    return problem


class PassMoments(NamedTuple):
    """The passes' moments, as `pass_summary` takes them, with the heads side by side.

    With `by_token`, a row of the other two is the sum over several tokens.
    """

    mean: Tensor  # (B, n or fewer, H * d)
    variance: Tensor
    by_token: Tensor | None = None  # (B, n, H): the variance's sums over each head's channels


def attention_moments(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, bias: Tensor,
    attn_mask: Tensor | None, dropout_p: float, is_causal: bool, *, relaxed: Tensor | None,
    ranks: Tensor | None, query_mask: Tensor | None, backend: str | None = None,
) -> tuple[Tensor, PassMoments]:  # fmt: skip
    """The mean, (B, n, H * d), and the moments: pooled, where a kernel can spare writing them."""
    p = _problem(
        query, key, value, positions, bias, attn_mask, dropout_p, is_causal, None, "mean_var",
        relaxed, ranks, query_mask,
    )  # fmt: skip
    recorded = torch.is_grad_enabled() or torch.compiler.is_exporting()
    if recorded or (chosen := ATTENTION.choose(p, backend, p.query.dtype)) == "reference":
        mean, variance = (x.transpose(1, 2).flatten(2) for x in ATTENTION(p, backend))
        return mean, PassMoments(mean, variance)
    out, sums = ATTENTION.launch(p._replace(reduce="pooled"), chosen)
    return out.transpose(1, 2).flatten(2), PassMoments(*split_sums(p, sums))


@torch.no_grad()
def attention_weights(
    query: Tensor, key: Tensor, positions: Tensor, bias: Tensor, attn_mask: Tensor | None,
    is_causal: bool, query_mask: Tensor | None,
) -> Tensor:  # fmt: skip
    """(B, H, n, n): the passes' mean weights, which no fused backend ever forms."""
    mask = None if attn_mask is None else _autocast(attn_mask)
    query, key = _autocast(query), _autocast(key)
    tensors = query, key, key, bias, None, positions, None, mask, query_mask, None
    problem = Problem(*tensors, 0.0, is_causal, query.shape[-1] ** -0.5, "mean")
    return reference.mean_weights(ATTENTION.checked(problem))


def _autocast(x: Tensor) -> Tensor:
    """Casts as PyTorch's attention does. Done here so that the bias keeps its precision."""
    if not x.is_floating_point() or x.dtype == torch.float64 or x.is_meta:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
