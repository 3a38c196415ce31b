"""The classifier: the network, with calibrated predictions."""

from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification

from bayesian_transformer.hf._models.config import BayesianTransformerConfig
from bayesian_transformer.hf._models.network import Network
from bayesian_transformer.hf._predict.inputs import Inputs
from bayesian_transformer.hf._predict.predictor import Predictor


class BayesianTransformerForSequenceClassification(Predictor, Network):
    """Embeddings, Bayesian layers, max pooling over the last layer's features, and a linear head.

    In `predict`, `logits` are those of `forward`, and `layer_uncertainty` is the last layer's
    `uncertainty["total"]`.
    """

    def _read(self, **inputs: Any) -> Inputs:
        """A token's place does not matter here, so all padding goes."""
        inputs.pop("token_type_ids", None)
        if unknown := inputs.keys() - {"input_ids", "attention_mask"}:
            raise TypeError(
                f"the classifier takes no {min(unknown)}; expected a tokenizer's output"
            )
        mask = inputs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() > 2:
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; expected (N, n)")
        return super()._read(**inputs).without_padding()

    def _score_batch(self, batch: dict[str, Any], branch_layers: int) -> dict[str, Tensor]:
        k = self.config.k_permutations
        x, masks = self._embed(batch["input_ids"], batch.get("attention_mask"))
        layers = list(self.layers)
        shared, branched = layers[:-branch_layers], layers[-branch_layers:]
        x = self._encode(shared, x, masks)["hidden_states"] if shared else x
        # The passes of one layer share its attention, and one pass is its own mean.
        out = self._encode(branched, x, masks, uncertainty=True, passes=branch_layers == 1 < k)
        passes = out.get("passes", out["hidden_states"].unsqueeze(1))
        if branch_layers > 1 and k > 1:
            each = self._encode(branched, x.repeat(k, 1, 1), masks.branch(k))["hidden_states"]
            passes = each.unflatten(0, (k, -1)).transpose(0, 1)
        return {
            "logits": self.classifier(out["hidden_states"]),
            "pass_logits": self.classifier(passes),
            "layer_uncertainty": out["uncertainty"]["total"],
        }


AutoConfig.register(BayesianTransformerConfig.model_type, BayesianTransformerConfig)
AutoModelForSequenceClassification.register(
    BayesianTransformerConfig, BayesianTransformerForSequenceClassification
)
