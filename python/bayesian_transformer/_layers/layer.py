"""The layer that returns a dict."""

from typing import Any

from torch import Tensor

from bayesian_transformer._common import validate
from bayesian_transformer._common.checkpointing import refusing_gradients
from bayesian_transformer._layers.block import BayesianBlock
from bayesian_transformer._layers.config import Architecture, Wanted, to_config
from bayesian_transformer._layers.masks import Masks, read_mask


class BayesianExpectationTransformerLayer(BayesianBlock):
    """An encoder layer that averages attention over k token orders, and scores its uncertainty.

    After "LLMs are Bayesian, in Expectation, not in Realization" (arXiv 2507.11768).
    `config` is a dict or a dataclass with the keys of `BayesianLayerConfig`.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(to_config(config), Architecture())

    def forward(
        self,
        x: Tensor,
        mask: Tensor | Masks | None = None,
        return_uncertainty: bool = False,
        return_passes: bool = False,
        return_features: bool = False,
    ) -> dict[str, Any]:
        """Takes (B, n, d_model), and returns a dict with `hidden_states` of the same shape.

        Args:
            mask: (B, n) with 1 for a real token and 0 for padding; or a 3-D or 4-D mask that
                broadcasts to (B, n, n) or (B, H, n, n), where 1 attends. Other floats are added.
            return_uncertainty: adds `uncertainty`, a dict of `total`, `epistemic` and `aleatoric`;
                `epistemic_uncertainty`, `aleatoric_uncertainty` and `spread`, all (B,); and
                `token_uncertainty`, `token_aleatoric` and `token_spread`, (B, n).
            return_passes: adds `passes` (B, k, n, d_model), each through the rest of the layer.
            return_features: adds the feed-forward activations, `features` (B, n, d_ff), and
                `pass_features` if passes are returned.
        """
        self._check_input("x", x, dims=(3,))
        masks = read_mask(mask, x, self.config.n_heads)
        out = self._run(x, masks, Wanted(return_uncertainty, return_passes, return_features))
        return refusing_gradients(out) if validate.is_detached(self, x) else out
