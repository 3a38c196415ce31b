"""The computation of a Bayesian encoder layer, whatever interface it is given."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._averaging import PermutationAveraging
from bayesian_transformer._config import BayesianLayerConfig
from bayesian_transformer._masks import Masks
from bayesian_transformer._moments import pass_moments, token_mean
from bayesian_transformer._versioned import VersionedModule
from bayesian_transformer.statistics_encoder_v2 import StatisticsEncoderV2


class SelfAttention(nn.Module):
    def __init__(self, config: BayesianLayerConfig) -> None:
        super().__init__()
        self.num_heads = config.n_heads
        self.in_proj = nn.Linear(config.d_model, 3 * config.d_model)
        self.out_proj = nn.Linear(config.d_model, config.d_model)
        self.averaging = PermutationAveraging(config)
        # As nn.MultiheadAttention starts.
        nn.init.xavier_uniform_(self.in_proj.weight)
        nn.init.zeros_(self.in_proj.bias)
        nn.init.zeros_(self.out_proj.bias)

    def forward(
        self, x: Tensor, masks: Masks, with_variance: bool, with_passes: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Before `out_proj`: the mean and variance, (B, n, d), and the passes, (B, k, n, d)."""
        projected = self.in_proj(x).unflatten(2, (3, self.num_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        if with_passes:
            passes = _merge_heads(self.averaging(query, key, value, masks, "none")).transpose(0, 1)
            return *pass_moments(passes), passes
        if with_variance:
            mean, variance = self.averaging(query, key, value, masks, "mean_var")
            return _merge_heads(mean), _merge_heads(variance), None
        return _merge_heads(self.averaging(query, key, value, masks)), None, None


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)


class BayesianBlock(VersionedModule):
    """A post-norm encoder layer with ReLU, whose attention is the mean of k passes."""

    def __init__(self, config: BayesianLayerConfig) -> None:
        super().__init__()
        assert config.d_ff is not None
        self.config = config
        self.self_attn = SelfAttention(config)
        self.linear1 = nn.Linear(config.d_model, config.d_ff)
        self.linear2 = nn.Linear(config.d_ff, config.d_model)
        self.norm1 = nn.LayerNorm(config.d_model)
        self.norm2 = nn.LayerNorm(config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.statistics = StatisticsEncoderV2(config.d_model, config.dropout)

    def anneal_temperature(self) -> None:
        """Call once an epoch. With sampled permutations it does nothing."""
        if (generator := self.self_attn.averaging.generator) is not None:
            generator.anneal_temperature()

    def get_auxiliary_losses(self) -> dict[str, Tensor]:
        """Scalars to add to the loss, usually with weight 0.05. They depend on parameters alone."""
        generator = self.self_attn.averaging.generator
        if generator is None:
            return {"permutation_collapse": self.self_attn.averaging.position_bias.new_zeros(())}
        return {"permutation_collapse": generator.get_regularization_loss()}

    def _run(
        self,
        x: Tensor,
        masks: Masks,
        uncertainty: bool = False,
        passes: bool = False,
        features: bool = False,
    ) -> dict[str, Any]:
        if masks.real is not None:  # whatever padding holds must reach no output or gradient
            x = torch.where(masks.real.unsqueeze(2), x, 0)
        mean, variance, each_pass = self.self_attn(x, masks, uncertainty, passes)
        # The mean goes first, so that its dropout does not depend on what else is asked for.
        hidden, activations = self._after_attention(x, mean)
        out: dict[str, Any] = {"hidden_states": hidden}
        if features:
            out["features"] = activations
        if passes:
            out["passes"], activations = self._after_attention(x.unsqueeze(1), each_pass)
            if features:
                out["pass_features"] = activations
        if uncertainty:
            out.update(self._uncertainty(mean, variance, masks.real))
        return out

    def _after_attention(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, and the feed-forward block's activations."""
        x = self.norm1(x + self.dropout(self.self_attn.out_proj(attended)))
        activations = self.linear1(x)
        # In place saves a large allocation, but under autograd it would copy the view's gradient.
        activations = activations.relu() if activations.requires_grad else activations.relu_()
        return self.norm2(x + self.dropout(self.linear2(self.dropout(activations)))), activations

    def _uncertainty(self, mean: Tensor, variance: Tensor, real: Tensor | None) -> dict[str, Any]:
        pooled_variance = token_mean(variance, real)
        epistemic = pooled_variance.mean(1)
        aleatoric = self.statistics._encode(token_mean(mean, real), pooled_variance)["uncertainty"]
        by_token = variance.mean(2)
        return {
            "epistemic_uncertainty": epistemic,
            "aleatoric_uncertainty": aleatoric,
            "token_uncertainty": by_token if real is None else torch.where(real, by_token, 0),
            "uncertainty": {
                "total": epistemic + aleatoric,
                "epistemic": epistemic,
                "aleatoric": aleatoric,
            },
        }
