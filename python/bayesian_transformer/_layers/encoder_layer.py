"""The drop-in for `nn.TransformerEncoderLayer`."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import in_backward
from bayesian_transformer._common import validate
from bayesian_transformer._common.checkpointing import refusing_gradients
from bayesian_transformer._layers.block import BayesianBlock
from bayesian_transformer._layers.config import Architecture, Wanted, to_config
from bayesian_transformer._layers.from_torch import check_copyable, copy_of
from bayesian_transformer._layers.masks import Masks, of_keys

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
}


class _Recording(threading.local):
    """What `record_uncertainty` has asked of a layer, in each thread. A copy starts afresh."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] | None = None
        self.wanted = Wanted()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class BayesianEncoderLayer(BayesianBlock):
    """Has the constructor, masks and layouts of `nn.TransformerEncoderLayer`.

    Further keywords are the keys of `BayesianLayerConfig`. `record_uncertainty` gets the
    uncertainty out. It is no subclass of PyTorch's layer, whose container would bypass it.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = nn.functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        for key, ours in (("n_heads", "nhead"), ("d_ff", "dim_feedforward")):
            if key in options:
                raise TypeError(f"BayesianEncoderLayer takes {key} as {ours}, as PyTorch's does")
        sizes = {"d_model": d_model, "n_heads": nhead, "d_ff": dim_feedforward, "dropout": dropout}
        function = _ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
        if not callable(function):
            raise ValueError(f"activation is {activation!r}; expected 'relu', 'gelu' or a callable")
        eps = validate.number("layer_norm_eps", layer_norm_eps, 0)
        architecture = Architecture(function, eps, batch_first, norm_first, bias)
        with contextlib.nullcontext() if device is None else torch.device(device):
            super().__init__(to_config(sizes | options), architecture)
        self.to(device=device, dtype=dtype)
        self._recording = _Recording()
        self._wanted_by_checkpoint = Wanted()

    @classmethod
    def from_torch(
        cls, layer: nn.TransformerEncoderLayer, **options: Any
    ) -> "BayesianEncoderLayer":
        """A copy of the layer with a zero position bias, and so with the same outputs.

        The passes stay equal until the bias has learned.
        """
        check_copyable(layer)
        source, one_rate = copy_of(layer), "dropout" in options
        attention, weight = source.self_attn, source.self_attn.in_proj_weight
        new = cls(
            attention.embed_dim,
            attention.num_heads,
            source.linear1.out_features,
            options.pop("dropout", attention.dropout),
            source.activation,
            batch_first=attention.batch_first,
            norm_first=source.norm_first,
            bias=attention.in_proj_bias is not None,
            device=weight.device,
            dtype=weight.dtype,
            **options,
        ).train(layer.training)
        dropouts = () if one_rate else ("dropout", "dropout1", "dropout2")
        for name in ("linear1", "linear2", "norm1", "norm2", *dropouts):
            setattr(new, name, getattr(source, name))
        ours = new.self_attn.train(attention.training)
        ours.in_proj.weight, ours.in_proj.bias = weight, attention.in_proj_bias
        ours.out_proj.weight, ours.out_proj.bias = (
            attention.out_proj.weight,
            attention.out_proj.bias,
        )
        nn.init.zeros_(ours.averaging.position_bias)
        return new

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """In a boolean mask True means "ignore"; a float mask is added to the scores.

        `is_causal` promises that `src_mask`, which may then be left out, is the causal mask.
        """
        if isinstance(src, Tensor) and src.is_nested:
            if src_mask is not None or src_key_padding_mask is not None:
                raise ValueError("src is a nested tensor and has a mask; expected one or the other")
            return self._forward_nested(src, is_causal)
        self._check_input("src", src, dims=(2, 3))
        batched, batch_first = src.dim() == 3, self.self_attn.batch_first
        x = src.unsqueeze(0) if not batched else src if batch_first else src.transpose(0, 1)
        masks = self._read_masks(x, batched, src_mask, src_key_padding_mask, bool(is_causal))
        records, wanted = self._recording.records, self._recording.wanted
        if in_backward():  # It must repeat the forward pass, and may be on a thread of its own.
            records, wanted = None, self._wanted_by_checkpoint
        elif self._wanted_by_checkpoint != wanted and validate.may_be_repeated(self, src):
            self._wanted_by_checkpoint = wanted
        out = self._run(x, masks, wanted)
        hidden = out.pop("hidden_states")
        if records is not None:
            records.append(refusing_gradients(out) if validate.is_detached(self, src) else out)
        if not batched:
            return hidden[0]
        return hidden if batch_first else hidden.transpose(0, 1).contiguous()

    def _forward_nested(self, src: Tensor, is_causal: bool) -> Tensor:
        """An nn.TransformerEncoder that was built on PyTorch's layers hands padding over so."""
        samples, axis = src.unbind(), 0 if self.self_attn.batch_first else 1
        padded = nn.utils.rnn.pad_sequence(list(samples), batch_first=axis == 0)
        lengths = torch.tensor([len(sample) for sample in samples], device=src.device)
        padding = torch.arange(padded.shape[1 - axis], device=src.device) >= lengths.unsqueeze(1)
        rows = self.forward(padded, None, padding, is_causal).unbind(axis)
        trimmed = [row[: len(sample)] for row, sample in zip(rows, samples, strict=True)]
        return torch.nested.as_nested_tensor(trimmed, layout=src.layout)

    def _read_masks(
        self, x: Tensor, batched: bool, pairs: Tensor | None, padding: Tensor | None, causal: bool
    ) -> Masks:
        (batch, n, _), heads = x.shape, self.config.n_heads
        masks, wide = Masks(causal=causal), torch.promote_types(x.dtype, torch.float32)
        if padding is not None:
            _check_mask("src_key_padding_mask", padding, x, [(batch, n) if batched else (n,)])
            attends = padding.to(wide) if padding.is_floating_point() else ~padding
            masks = of_keys(attends.reshape(batch, 1, 1, n), batch, n)._replace(causal=causal)
        if pairs is None:
            return masks
        _check_mask("src_mask", pairs, x, [(n, n), (batch * heads, n, n)])
        if causal:
            return masks
        pairs = pairs if pairs.is_floating_point() else torch.where(pairs, -math.inf, 0.0)
        pairs = pairs.to(wide)
        pairs = pairs.unflatten(0, (batch, heads)) if pairs.dim() == 3 else pairs
        if (keys := masks.attention) is not None:
            pairs = pairs + keys if keys.is_floating_point() else pairs.where(keys, -math.inf)
        return masks._replace(attention=pairs)


def _check_mask(name: str, mask: Tensor, x: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        got = (
            f"has dtype {mask.dtype}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        )
        raise TypeError(
            f"{name} {got}; expected a boolean (True ignores) or an additive float tensor"
        )
    if not any(mask.shape == shape for shape in shapes):
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {tuple(mask.shape)}; expected {expected}")
    if mask.device != x.device:
        raise ValueError(f"{name} is on {mask.device}; expected src's device, {x.device}")
    if mask.is_floating_point() and mask.numel() and not mask.requires_grad:
        # Its largest value tells most masks apart from one of ones and zeros, in one call.
        if validate.is_readable(mask) and validate.peek(mask.max()) != 1:
            return
        message = (
            f"{name} holds ones and zeros as floats, which would be added to the scores and hide "
            "nothing; expected booleans, with True for what to ignore"
        )
        ones = mask == 1
        validate.refuse(ones.any() & (ones | (mask == 0)).all(), lambda found: found, message)


@contextlib.contextmanager
def record_uncertainty(
    model: nn.Module, *, attention_weights: bool = False, passes: bool = False
) -> Iterator[list[dict[str, Any]]]:
    """Yields a list that gains a dict for each call of a `BayesianEncoderLayer` in the model.

    Each dict has the uncertainty entries of `BayesianExpectationTransformerLayer`, batch first
    whatever the layout. With `attention_weights` it also has their mean over passes, (B, H, n, n),
    before dropout and without a gradient, and with `passes` the layer's output for each pass,
    (B, k, n, d_model). Only the calls of this thread are recorded.
    """
    layers = [module for module in model.modules() if isinstance(module, BayesianEncoderLayer)]
    if not layers:
        raise ValueError(f"model is a {type(model).__name__} with no BayesianEncoderLayer in it")
    recordings = [layer._recording for layer in layers]
    before = [(x.records, x.wanted) for x in recordings]
    records: list[dict[str, Any]] = []
    for x in recordings:
        x.records, x.wanted = records, Wanted(True, passes, weights=attention_weights)
    try:
        yield records
    finally:
        for x, state in zip(recordings, before, strict=True):
            x.records, x.wanted = state
