"""AdamW for models with a large table, of which each batch uses a few rows."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._common import validate


def embedding_groups(
    words: Tensor, pairs: nn.Module | None, lr: float, eps: float
) -> list[dict[str, Any]]:
    settings = {
        "lr": validate.number("embedding_lr", lr, 0),
        "eps": validate.positive("embedding_eps", eps),
    }
    groups = [{"name": "embeddings", "params": [words], **settings}]
    if pairs is not None:
        groups.append({"name": "pairs", "params": [pairs.weight], "by_row": True, **settings})
    return groups


class TableAdamW(torch.optim.AdamW):
    """In a group with `by_row`, only the rows that have a gradient step, as in `SparseAdam`.

    Such a gradient may be sparse or dense, with the same result. These groups take no decay.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, weight_decay=0.0, fused=True)
        self._step_supports_amp_scaling = False  # so that a GradScaler unscales for the tables too

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("by_row")]
        try:
            with torch.no_grad():  # Unwrapped, or the step's hooks would run twice.
                inspect.unwrap(torch.optim.AdamW.step)(self)
        finally:
            self.param_groups = groups
        for group in groups:
            for table in group["params"] if group.get("by_row") else ():
                if table.grad is not None:
                    self._step_rows(table, group)
        return loss

    @torch.no_grad()
    def _step_rows(self, table: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[table], group["betas"]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(table), torch.zeros_like(table)
        step = float(state["step"].add_(1))
        rows, grad = _used_rows(table.grad)
        mean = state["exp_avg"].index_select(0, rows).lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].index_select(0, rows).lerp_(grad.square(), 1 - beta2)
        state["exp_avg"].index_copy_(0, rows, mean)
        state["exp_avg_sq"].index_copy_(0, rows, square)
        rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        table.index_add_(0, rows, mean.div_(square.sqrt_().add_(group["eps"])).mul_(-rate))


def _used_rows(grad: Any) -> tuple[Tensor, Tensor]:
    """The numbers and the values of the rows that are not all zero."""
    numbers = None
    if grad.is_sparse:
        grad = grad.coalesce()
        numbers, grad = grad.indices()[0], grad.values()
    used = ((grad.amax(1) != 0) | (grad.amin(1) != 0)).nonzero()[:, 0]
    return used if numbers is None else numbers[used], grad.index_select(0, used)
