"""`predict` and the methods that fit its parts, for any model that gives logits for each pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bayesian_transformer._common import validate
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer._common.modes import evaluating
from bayesian_transformer.calibration import (
    ReviewThreshold,
    TemperatureScaler,
    _checks,
    review_threshold,
)
from bayesian_transformer.calibration._temperature import fit_to_passes
from bayesian_transformer.hf._predict.inputs import (
    IGNORED_LABEL,
    Inputs,
    Rows,
    check_rows,
    read_row,
)
from bayesian_transformer.hf._predict.review import StoredThreshold
from bayesian_transformer.hf._predict.unfamiliarity import TokenCounts

_BATCH_TOKENS = 2048


def fitted_parts(vocab_size: int) -> dict[str, nn.Module]:
    """The modules that a `Predictor` holds, before anything is fitted."""
    return {
        "calibrator": TemperatureScaler(),
        "review": StoredThreshold(),
        "token_counts": TokenCounts(vocab_size),
    }


def checked_branch_layers(branch_layers: int, config: Any) -> int:
    depth = config.num_hidden_layers
    if validate.count("branch_layers", branch_layers) > depth:
        raise ValueError(f"branch_layers is {branch_layers}; expected 1 to {depth}")
    return int(branch_layers)


class Predictor(nn.Module):
    """A mixin for a model of transformers that holds `fitted_parts` and defines `_score_batch`.

    Its methods take a tokenizer's output for any number of texts, padded or not:
    `model.predict(**tokenizer(texts))`. What they fit saves with the model.
    """

    config: Any
    device: Any
    dtype: Any
    calibrator: TemperatureScaler
    review: StoredThreshold
    token_counts: TokenCounts
    _labels_tokens = False  # whether each token gets a class, and not each text

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.register_state_dict_post_hook(_count_the_whole_vocabulary)
        self.register_load_state_dict_post_hook(_adopt_threshold)

    def _score_batch(self, batch: dict[str, Any], branch_layers: int) -> dict[str, Tensor]:
        """`logits` (B, ..., C), `pass_logits` (B, k, ..., C) and `layer_uncertainty` (B,)."""
        raise NotImplementedError

    def _mixed(self, scored: dict[str, Tensor]) -> dict[str, Tensor]:
        """A model that has a second source of logits mixes it in here, and fits the mix below."""
        return scored

    def _fit_mix(self, scored: dict[str, Tensor], labels: Any) -> None:
        pass

    def _read(self, **inputs: Any) -> Inputs:
        return Inputs(inputs, self._vocab_size(), getattr(self.config, "pad_token_id", None))

    def _calibrated_logits(self, logits: Tensor) -> Tensor:
        """What `forward` returns, so that every route to a probability gives the fitted one."""
        if not self.training:
            return logits / self.calibrator.temperature.to(logits.device)
        if logits.requires_grad and validate.is_traced():  # where a hook cannot go
            self._forget_calibration()
        elif logits.requires_grad:
            logits.register_hook(lambda _: self._forget_calibration())
        return logits

    def _forget_calibration(self) -> None:
        """For when the weights are about to change. The threshold's seal sees to itself."""
        self.calibrator.temperature.fill_(1)

    @property
    def review_threshold(self) -> ReviewThreshold | None:
        """What `fit_review_threshold` chose, if it still applies."""
        return self.review.read(self)

    def predict(
        self,
        input_ids: Rows | None = None,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
        *,
        labels: Rows | None = None,
        batch_tokens: int = _BATCH_TOKENS,
        branch_layers: int = 1,
        **inputs: Any,
    ) -> dict[str, Any]:
        """Takes k passes through the last `branch_layers` layers to the head, in `eval()`.

        `labels` is ignored, so that a training batch can be passed whole.

        Returns, with a row for each text:
            probs: the mean over the passes of the calibrated probabilities.
            uncertainty: `total` (the entropy of `probs`), `aleatoric` (the passes' mean entropy)
                and `epistemic` (their difference), in nats.
            logits, pass_logits: before calibration; one set, (N, C), and the passes', (N, k, C).
            layer_uncertainty: the last layer's own score.
            unfamiliarity: only after `fit_unfamiliarity`.
            needs_review: only after `fit_review_threshold`, with the same `branch_layers`.
        """
        masks = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        texts = self._read(input_ids=input_ids, **masks, **inputs)
        out: dict[str, Any] = self._mixed(self._score(texts, batch_tokens, branch_layers))
        out |= self._calibrated(out["pass_logits"])
        blank = self._blank(texts)
        if self.token_counts.tokens.any():
            out["unfamiliarity"] = self.token_counts(texts.ids()).masked_fill(blank, 1)
        real = texts.real().to(self.device) if self._labels_tokens else True
        out["uncertainty"] = {name: x * real for name, x in out["uncertainty"].items()}
        threshold = self.review_threshold
        if threshold and branch_layers == getattr(self.config, "review_branch_layers", 1):
            doubtful = threshold.needs_review(out["uncertainty"]["total"])
            out["needs_review"] = doubtful & real if self._labels_tokens else doubtful | blank
        return out

    def calibrate(self, input_ids: Rows | None = None, *, labels: Rows, **inputs: Any) -> float:
        """Fits and returns the temperature of `predict`, on texts that were not trained on.

        It first fits the mix with any n-grams. It forgets the review threshold, which was chosen
        for the old temperature.
        """
        passes, labels, _ = self._labelled(labels, True, input_ids=input_ids, **inputs)
        fit_to_passes(self.calibrator, passes, labels)
        self.review.clear()
        return self.calibrator.temperature.item()

    def fit_review_threshold(
        self,
        input_ids: Rows | None = None,
        *,
        labels: Rows,
        max_error_rate: float,
        confidence: float = 0.95,
        **inputs: Any,
    ) -> ReviewThreshold:
        """Sets which texts `predict` marks `needs_review`: see `calibration.review_threshold`.

        The texts must not have been used to train, tune or calibrate.
        """
        passes, labels, text = self._labelled(labels, False, input_ids=input_ids, **inputs)
        if self._labels_tokens:  # The bound needs independent rows, which a text's tokens are not.
            picked = _one_of_each(text)
            passes, labels = passes[picked], labels[picked]
        self._learn_markers(self._read(input_ids=input_ids, **_of_model(inputs)))
        out = self._calibrated(passes)
        probs, classes = _checks.probs_and_labels(out["probs"], labels)
        errors = probs.argmax(1) != classes
        chosen = review_threshold(
            out["uncertainty"]["total"], errors, max_error_rate, confidence=confidence
        )
        self.review.write(chosen, self)
        self.config.review_branch_layers = int(inputs.get("branch_layers", 1))
        return chosen

    def fit_unfamiliarity(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        token_type_ids: Rows | None = None,
    ) -> None:
        """Counts the tokens of the training texts, in place of any earlier counts."""
        texts = self._read(input_ids=input_ids, attention_mask=attention_mask)
        if not any(len(text) for text in texts.ids()):
            raise ValueError(f"input_ids has {len(texts)} rows and no token; expected some text")
        self.token_counts.fit(texts.ids(), self._vocab_size())
        self._learn_markers(texts)

    def _learn_markers(self, texts: Inputs) -> None:
        if markers := texts.markers():
            self.config.marker_token_ids = sorted(
                {*markers, *getattr(self.config, "marker_token_ids", ())}
            )

    def _blank(self, texts: Inputs) -> Tensor:
        """(N,): whether a text has no token but those that the tokenizer puts around every one."""
        return texts.blank(getattr(self.config, "marker_token_ids", [])).to(self.device)

    def _vocab_size(self) -> int:
        embeddings = self.get_input_embeddings()  # type: ignore[operator]
        return getattr(embeddings, "num_embeddings", self.config.vocab_size)

    @torch.no_grad()
    def _score(self, texts: Inputs, batch_tokens: int, branch_layers: int) -> dict[str, Tensor]:
        batch_tokens = validate.count("batch_tokens", batch_tokens)
        branch_layers = checked_branch_layers(branch_layers, self.config)
        # With no texts, one empty text gives the shapes.
        batches = (texts if len(texts) else self._read(input_ids=[[]])).batches(batch_tokens)
        order, scored = [], []
        with evaluating(self):
            for rows, batch in batches:
                order += rows
                moved = {
                    name: x.to(self.device) if isinstance(x, Tensor) else x
                    for name, x in batch.items()
                }
                scored.append(self._score_batch(moved, branch_layers))
        real = texts.real().to(self.device) if self._labels_tokens else None
        restore = torch.tensor(order, device=self.device).argsort()[: len(texts)]
        wide, out = torch.promote_types(self.dtype, torch.float32), {}
        for name in scored[0]:
            parts = [batch[name].to(wide) for batch in scored]
            if real is None or "logits" not in name:
                out[name] = torch.cat(parts)[restore]
                continue
            padded = [nn.functional.pad(x, (0, 0, 0, real.shape[1] - x.shape[-2])) for x in parts]
            kept = real[:, None, :, None] if name == "pass_logits" else real[:, :, None]
            out[name] = torch.cat(padded)[restore].where(kept, 0)
        return out

    def _calibrated(self, passes: Tensor) -> dict[str, Any]:
        # Passes can be so close that fp32 would round the difference of their entropies to noise.
        probs = self.calibrator(passes.cpu().double()).softmax(-1)
        uncertainty = decompose_uncertainty(probs, dim=1)
        return {
            "probs": probs.mean(1).to(passes),
            "uncertainty": {name: x.to(passes) for name, x in uncertainty.items()},
        }

    def _labelled(
        self,
        labels: Any,
        fit_mix: bool,
        batch_tokens: int = _BATCH_TOKENS,
        branch_layers: int = 1,
        **inputs: Any,
    ) -> tuple[Tensor, Any, Tensor]:
        """Each labelled text's or token's `pass_logits` (M, k, C), label, and text's number."""
        texts = self._read(**inputs)
        if not self._labels_tokens:
            scored = self._score(texts, batch_tokens, branch_layers)
            if fit_mix:
                self._fit_mix(scored, labels)
            return self._mixed(scored)["pass_logits"], labels, torch.arange(len(texts))
        rows = [read_row("labels", row) for row in labels]
        check_rows("labels", rows, texts.lengths)
        labels = pad_sequence(rows, batch_first=True) if rows else torch.zeros(0, 0)
        counted = texts.real() & (labels != IGNORED_LABEL)
        passes = self._score(texts, batch_tokens, branch_layers)["pass_logits"].cpu()
        return passes.transpose(1, 2)[counted], labels[counted], counted.nonzero()[:, 0]


def _of_model(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in inputs.items() if name not in ("batch_tokens", "branch_layers")}


def _adopt_threshold(model: Any, _: Any) -> None:
    model.review.adopt(model)


def _count_the_whole_vocabulary(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A loader sizes the counts by the config, which resizing the embeddings changes."""
    name = f"{prefix}token_counts.tokens"
    if name in state and (more := model.config.vocab_size - len(state[name])):
        state[name] = nn.functional.pad(state[name], (0, more))


def _one_of_each(groups: Tensor) -> Tensor:
    """A random index into each run of equal numbers. It is the same in every call."""
    sizes = groups.unique_consecutive(return_counts=True)[1]
    shares = torch.rand(len(sizes), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return sizes.cumsum(0) - sizes + (shares * sizes).long()
