"""What a layer keeps, besides its head, to score samples and tokens."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import Moments, state_size
from bayesian_transformer._common.wide import WideBuffers

_USUAL_LOSS = 0.1


class RunningMoments(WideBuffers):
    """The moments of what the layer gave in training, as `bayes_kernels` lays them out."""

    state: Tensor

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.d_model = d_model
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("state", torch.zeros(state_size(d_model), dtype=dtype))

    def reset_parameters(self) -> None:
        self.state.zero_()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state.get(f"{prefix}state")
        if stored is not None and not stored.is_meta and not stored.isfinite().all():
            raise ValueError(f"the saved {prefix}state is not finite; expected running moments")
        super()._load_from_state_dict(state, prefix, *rest)

    def for_stored_head(self, log_temperature: Tensor) -> Tensor:
        """The state of a layer that kept none. A head that was trained still gives it a score."""
        state = torch.zeros(self.state.shape, device=log_temperature.device)
        level = state.new_tensor([1e-6, math.log(_USUAL_LOSS), 0])  # the first batch replaces it
        Moments.of(state, self.d_model).levels[2] = level * (log_temperature != 0)
        return state


class TokenHead(nn.Module):
    """Estimates each token's loss from the layer's output. It starts constant."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(d_model))
        self.bias = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        """(B, n), in at least fp32, and zero at padding."""
        score = nn.functional.linear(tokens.to(self.weight.dtype), self.weight[None], self.bias)
        wide = torch.promote_types(score.dtype, torch.float32)
        estimate = nn.functional.softplus(score.squeeze(2).to(wide))
        return estimate if real is None else estimate * real
