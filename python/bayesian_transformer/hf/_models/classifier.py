"""The classifier: the network, with calibrated predictions."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from bayesian_transformer._common import validate
from bayesian_transformer.calibration import _checks
from bayesian_transformer.hf._models.config import BayesianTransformerConfig
from bayesian_transformer.hf._models.network import Network
from bayesian_transformer.hf._models.ngrams import EVEN_MIX, NgramPath, fit_mix, fit_ngrams
from bayesian_transformer.hf._predict.inputs import Inputs, Rows
from bayesian_transformer.hf._predict.predictor import Predictor
from bayesian_transformer.hf._tasks.tasks import Tasks


class BayesianTransformerForSequenceClassification(Predictor, Network):
    """Embeddings, Bayesian layers, max pooling over the last layer's features, and a linear head.

    In `predict`, `logits` are those of `forward` before the temperature, `layer_uncertainty` is the
    last layer's `uncertainty["total"]`, and any `ngram_logits` are those of the n-grams alone.
    """

    def fit_pairs(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
        *,
        max_pairs: int = 200_000,
    ) -> None:
        """Adds embeddings for the commonest pairs of neighbouring tokens in the training texts.

        They start at zero. Call this before making the optimiser.
        """
        self._refuse_compressed("fit_pairs")
        self._refuse_adapted("fit_pairs")
        if self.embeddings.pairs is not None:
            raise ValueError(
                f"the model has embeddings for {self.config.n_pairs} pairs, which this would "
                "discard; expected a model whose n_pairs is 0"
            )
        texts = self._read(input_ids=input_ids, attention_mask=attention_mask).ids()
        most = validate.count("max_pairs", max_pairs)
        self.config.n_pairs = self.embeddings.fit_pairs(texts.tolist(), most)

    def fit_ngrams(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
        *,
        labels: Rows,
    ) -> None:
        """Fits a regression on the training texts' hashed 1- to 3-grams, in place of any earlier.

        In `eval()` its logits are then mixed with the transformer's: evenly, until `calibrate`.
        """
        self._refuse_compressed("fit_ngrams")
        self._refuse_adapted("fit_ngrams")
        texts = self._read(input_ids=input_ids, attention_mask=attention_mask).ids()
        path = fit_ngrams(texts, self._tasks.read_any(labels, len(texts)), self._tasks)
        if path is None:
            raise ValueError(
                f"input_ids has {len(texts)} rows, and no token that is in two of them; expected "
                "more text"
            )
        self._set_ngrams(path)

    def fit_unfamiliarity(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
    ) -> None:
        """Counts the tokens of the training texts, in place of any earlier counts."""
        self._refuse_compressed("fit_unfamiliarity")
        texts = self._read(input_ids=input_ids, attention_mask=attention_mask)
        if not len(texts.ids().values):
            raise ValueError(f"input_ids has {len(texts)} rows and no token; expected some text")
        self.token_counts.fit(texts.ids(), self._vocab_size())
        self._learn_markers(texts)

    def _own_scores(self, texts: Inputs) -> dict[str, Tensor]:
        if not self.token_counts.tokens.any():
            return {}
        return {"unfamiliarity": self.token_counts(texts.ids())}

    @torch.inference_mode(False)
    def _set_ngrams(self, path: NgramPath) -> None:
        self.ngrams = path.to(self.device, self.dtype).train(self.training)
        self.config.n_ngrams = len(path.buckets)
        self._forget_calibration()

    def _set_tasks(self, tasks: Tasks, head: nn.Linear) -> None:
        super()._set_tasks(tasks, head)
        self.ngrams, self.config.n_ngrams = None, 0

    def _forget_calibration(self) -> None:
        super()._forget_calibration()
        if self.ngrams is not None:
            self.ngrams.mix.fill_(EVEN_MIX)

    def _mixed(self, scored: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.ngrams is None:
            return scored
        own = scored["ngram_logits"]
        return scored | {
            "logits": self.ngrams.mixed(scored["logits"], own),
            "pass_logits": self.ngrams.mixed(scored["pass_logits"], own.unsqueeze(1)),
        }

    def _fit_mix(self, scored: dict[str, Tensor], table: Tensor) -> None:
        if self.ngrams is None:
            return
        both = scored["pass_logits"].mean(1).cpu(), scored["ngram_logits"].cpu()
        _checks.check_finite("logits", both[0])
        for task in self._tasks:
            targets, known = task.targets(table)
            logits, own = (x[known, task.logits] for x in both)
            self.ngrams.set_mix(task.logits, fit_mix(logits, own, targets[known], task))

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
        self._refuse_prompts()
        k = self.config.k_permutations
        x, masks = self._embed(batch["input_ids"], batch.get("attention_mask"), read=True)
        layers = list(self.layers)
        shared, branched = layers[:-branch_layers], layers[-branch_layers:]
        x = self._encode(shared, x, masks)["hidden_states"] if shared else x
        # The passes of one layer share its attention, and one pass is its own mean.
        out = self._encode(branched, x, masks, uncertainty=True, passes=branch_layers == 1 < k)
        passes = out.get("passes", out["hidden_states"].unsqueeze(1))
        if branch_layers > 1 and k > 1:
            each = self._encode(branched, x.repeat(k, 1, 1), masks.branch(k))["hidden_states"]
            passes = each.unflatten(0, (k, -1)).transpose(0, 1)
        scored = {
            "logits": self.classifier(out["hidden_states"]),
            "pass_logits": self.classifier(passes),
            "layer_uncertainty": out["uncertainty"]["total"],
        }
        if self.ngrams is not None:
            scored["ngram_logits"] = self.ngrams(batch["input_ids"], masks.real)
        return scored


AutoConfig.register(BayesianTransformerConfig.model_type, BayesianTransformerConfig)
AutoModelForSequenceClassification.register(
    BayesianTransformerConfig, BayesianTransformerForSequenceClassification
)
