"""The classifier's calibrated predictions."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification

from bayesian_transformer._common import validate
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer._common.modes import evaluating
from bayesian_transformer.calibration import ReviewThreshold, _checks, review_threshold
from bayesian_transformer.calibration._temperature import fit_to_passes
from bayesian_transformer.hf._models.config import BayesianTransformerConfig
from bayesian_transformer.hf._models.network import Network
from bayesian_transformer.hf._predict.inputs import Rows, length_batches, unpadded

_BATCH_TOKENS = 2048


class BayesianTransformerForSequenceClassification(Network):
    """Embeddings, Bayesian layers, max pooling over the last layer's features, and a linear head.

    `predict` and the three methods that fit its parts take a tokenizer's output for any number of
    texts, padded or not: `model.predict(**tokenizer(texts))`. What they fit saves with the model.
    """

    @property
    def review_threshold(self) -> ReviewThreshold | None:
        """What `fit_review_threshold` chose, if it still applies."""
        return self.review.read()

    def predict(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
        *,
        labels: Rows | None = None,
        batch_tokens: int = _BATCH_TOKENS,
    ) -> dict[str, Any]:
        """Takes each of the last layer's k passes to the head, in `eval()` and without gradients.

        `labels` is ignored, so that a training batch can be passed whole.

        Returns, with a row for each text:
            probs: the mean over the passes of the calibrated probabilities.
            uncertainty: `total` (the entropy of `probs`), `aleatoric` (the passes' mean entropy)
                and `epistemic` (their difference), in nats.
            logits, pass_logits: before calibration; `forward`'s (N, C), and the passes' (N, k, C).
            layer_uncertainty: the last layer's own `uncertainty["total"]`.
            unfamiliarity: only after `fit_unfamiliarity`.
            needs_review: only after `fit_review_threshold`.
        """
        texts = unpadded(input_ids, attention_mask, self.config.vocab_size)
        out: dict[str, Any] = self._score(texts, validate.count("batch_tokens", batch_tokens))
        probs = self.calibrator(out["pass_logits"]).softmax(-1)
        out["probs"] = probs.mean(1)
        out["uncertainty"] = decompose_uncertainty(probs, dim=1)
        if (threshold := self.review_threshold) is not None:
            out["needs_review"] = threshold.needs_review(out["uncertainty"]["total"])
        return out

    def calibrate(self, input_ids: Rows, *, labels: Rows, **inputs: Any) -> float:
        """Fits and returns the temperature of `predict`, on texts that were not trained on.

        It forgets the review threshold, which was chosen for the old temperature.
        """
        passes = self.predict(input_ids, **inputs)["pass_logits"]
        fit_to_passes(self.calibrator, passes, labels)
        self.review.write(None)
        return self.calibrator.temperature.item()

    def fit_review_threshold(
        self,
        input_ids: Rows,
        *,
        labels: Rows,
        max_error_rate: float,
        confidence: float = 0.95,
        **inputs: Any,
    ) -> ReviewThreshold:
        """Sets which texts `predict` marks `needs_review`: see `calibration.review_threshold`.

        The texts must not have been used to train, tune or calibrate.
        """
        out = self.predict(input_ids, **inputs)
        probs, classes = _checks.probs_and_labels(out["probs"], labels)
        errors = probs.argmax(1) != classes
        chosen = review_threshold(
            out["uncertainty"]["total"], errors, max_error_rate, confidence=confidence
        )
        self.review.write(chosen)
        return chosen

    def fit_unfamiliarity(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
    ) -> None:
        """Counts the tokens of the training texts, in place of any earlier counts."""
        texts = unpadded(input_ids, attention_mask, self.config.vocab_size)
        if not any(len(text) for text in texts):
            raise ValueError(f"input_ids has {len(texts)} rows and no token; expected some text")
        self.token_counts.fit(texts)

    @torch.no_grad()
    def _score(self, texts: list[Tensor], batch_tokens: int) -> dict[str, Tensor]:
        counted = bool(self.token_counts.tokens.any())
        order, batches = [], []
        with evaluating(self):
            for rows, ids, mask in length_batches(texts, batch_tokens):
                order += rows
                mask = None if mask is None else mask.to(self.device)
                batches.append(self._score_batch(ids.to(self.device), mask, counted))
        restore = torch.tensor(order, dtype=torch.int64, device=self.device).argsort()
        return {name: torch.cat([batch[name] for batch in batches])[restore] for name in batches[0]}

    def _score_batch(self, ids: Tensor, mask: Tensor | None, counted: bool) -> dict[str, Tensor]:
        out = self._encode(ids, mask, uncertainty=True, passes=True)
        wide = torch.promote_types(self.dtype, torch.float32)
        scores = {
            "logits": self.classifier(out["hidden_states"]).to(wide),
            "pass_logits": self.classifier(out["passes"]).to(wide),
            "layer_uncertainty": out["uncertainty"]["total"],
        }
        if counted:
            scores["unfamiliarity"] = self.token_counts(ids, mask)
        return scores


AutoConfig.register(BayesianTransformerConfig.model_type, BayesianTransformerConfig)
AutoModelForSequenceClassification.register(
    BayesianTransformerConfig, BayesianTransformerForSequenceClassification
)
