"""Seeded inputs, and their comparison with the oracle in values and gradients."""

import dataclasses
import math

import torch

from bayes_kernels import permuted_attention
from tests.backends import assert_close_to_oracle
from tests.kernels.attention import oracle


@dataclasses.dataclass
class Case:
    batch: int = 2
    heads: int = 2
    n: int = 37
    d: int = 16
    k: int = 3
    radius: int = 3
    dtype: torch.dtype = torch.float32
    reduce: str = "mean_var"
    mask: str | None = None
    causal: bool = False
    dropout: float = 0.0
    scale: float | None = None
    spread: float = 1e6  # how far tokens move
    per_sample: bool = True
    block: int = 0  # N of `relaxed`, or 0 for none
    queries: float = 1.0  # the share of tokens that `query_mask` keeps
    live: float = 1.0  # the share of each output's rows that get a gradient
    seed: int = 0

    def __post_init__(self):
        torch.manual_seed(self.seed)
        shape = (self.batch, self.heads, self.n, self.d)
        self.query, self.key, self.value = (torch.randn(shape).to(self.dtype) for _ in range(3))
        self.bias = 2 * torch.randn(self.heads, 2 * self.radius + 1)
        noise = torch.randn((self.k, self.batch, self.n) if self.per_sample else (self.k, self.n))
        self.positions = (torch.arange(self.n) + self.spread * noise).argsort().argsort()
        self.attn_mask = self._make_mask()
        self.ranks = torch.arange(self.n).expand(self.batch, self.n)
        if self.mask in ("right", "left", "holes"):
            real = self.attn_mask[:, 0, 0]
            self.ranks = torch.where(real, real.cumsum(1) - 1, -1)
        self.query_mask = (
            torch.rand(self.batch, self.n) < self.queries if self.queries < 1 else None
        )

    def _make_mask(self):
        batch, heads, n = self.batch, self.heads, self.n
        right = (torch.arange(n) < torch.randint(1, max(n, 1) + 1, (batch, 1))).view(batch, 1, 1, n)
        holes = torch.rand(batch, 1, 1, n) < 0.6
        pairs = torch.rand(batch, heads, n, n) < 0.7
        return {
            None: None,
            "right": right,
            "left": right.flip(-1),
            "holes": holes,
            "float_keys": torch.randn(holes.shape).masked_fill(~holes, -math.inf).to(self.dtype),
            "head_keys": pairs[:, :, :1],
            "queries": pairs[:, :1, :, :1],
            "pairs": pairs,
            "square": torch.rand(n, n) < 0.5,
            "float_pairs": torch.randn(pairs.shape).masked_fill(~pairs, -math.inf).to(self.dtype),
        }[self.mask]

    def weigh(self, outputs):
        """A loss that gives each output a seeded random gradient, exact in every dtype."""
        generator = torch.Generator().manual_seed(self.seed + 1)
        weights = [torch.randn(x.shape, generator=generator).bfloat16() for x in outputs]
        for w in weights:
            w *= torch.rand(*w.shape[:-1], 1, generator=generator) < self.live
        return sum((x * w.to(x)).sum() for x, w in zip(outputs, weights, strict=True))

    def _results(self, outputs, leaves):
        names = [*["out", "var"][: len(outputs)], "query", "key", "value", "bias", "relaxed"]
        values = [*outputs, *torch.autograd.grad(self.weigh(outputs), leaves)]
        return {name: x.detach().cpu() for name, x in zip(names, values, strict=False)}

    def run(self, target):
        """The outputs and gradients of a backend, by name."""
        device = target.device
        inputs = [self.query, self.key, self.value, self.bias]
        inputs += [torch.rand(self.k, self.block, self.block)] if self.block else []
        leaves = [x.detach().to(device).requires_grad_() for x in inputs]
        torch.manual_seed(self.seed)
        outputs = permuted_attention(
            *leaves[:3],
            self.positions.to(device),
            leaves[3],
            None if self.attn_mask is None else self.attn_mask.to(device),
            self.dropout,
            self.causal,
            scale=self.scale,
            reduce=self.reduce,
            relaxed=leaves[4] if self.block else None,
            ranks=self.ranks.to(device) if self.block else None,
            query_mask=None if self.query_mask is None else self.query_mask.to(device),
            backend=target.backend,
        )
        return self._results(outputs if self.reduce == "mean_var" else (outputs,), leaves)

    def _reduced(self, passes):
        if self.query_mask is not None:
            passes = passes * self.query_mask[:, None, :, None]
        return oracle.reduced(passes, self.reduce)

    def expected(self, dtype, device="cpu"):
        """The same from the literal definition. The device is where the dropout key is drawn."""
        inputs = [x.detach().to(dtype) for x in (self.query, self.key, self.value, self.bias)]
        keep = None
        if self.dropout:
            torch.manual_seed(self.seed)
            key = torch.randint(2**32, (2,), device=device)
            keep = oracle.dropout_factors(key, (*self.query.shape[:3], self.n), self.dropout)
        options = (self.attn_mask, self.causal, self.scale, keep)
        leaves = [x.clone().requires_grad_() for x in inputs]
        passes = oracle.passes(*leaves[:3], self.positions, leaves[3], *options)
        results = self._results(self._reduced(passes), leaves)
        if self.block:
            results["relaxed"] = oracle.relaxed_gradient(
                lambda passes: self.weigh(self._reduced(passes)),
                *inputs[:3], self.positions, inputs[3], self.block, self.ranks, *options,
            )  # fmt: skip
        return results

    def check(self, target, floor=None):
        actual = self.run(target)
        exact, plain = (self.expected(t, target.device) for t in (torch.float64, self.dtype))
        assert actual.keys() == exact.keys()
        assert actual["out"].dtype == self.dtype
        for name in exact:
            assert_close_to_oracle(actual[name], exact[name], plain[name], name, floor)
        return actual


def check_masked_queries(case, target):
    """They give zeros, though they and their upstream gradients hold NaN."""
    masked = ~case.query_mask[:, None, :, None]
    clean, weigh = case.check(target), case.weigh

    def with_poisoned_gradients(outputs):
        for x in outputs:
            x.register_hook(lambda grad: grad.masked_fill(masked.to(grad.device), math.nan))
        return weigh(outputs)

    case.query, case.weigh = case.query.masked_fill(masked, math.nan), with_poisoned_gradients
    results = case.run(target)
    torch.testing.assert_close(results, clean)
    for name in {"out", "var", "query"} & results.keys():
        assert not results[name].masked_select(masked).any()
