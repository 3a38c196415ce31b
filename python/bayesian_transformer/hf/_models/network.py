"""The classifier's weights, forward pass and loss."""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from bayesian_transformer._common import distributed
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer
from bayesian_transformer._layers.masks import Masks, read_mask
from bayesian_transformer._training.adversarial import adversarial_shift
from bayesian_transformer._training.groups import parameter_groups
from bayesian_transformer._training.losses import uncertainty_loss
from bayesian_transformer._training.optimizer import TableAdamW, embedding_groups
from bayesian_transformer.hf._adapters import Adaptable
from bayesian_transformer.hf._models.config import (
    FORMAT_VERSION,
    BayesianTransformerConfig,
    checked_layer_config,
)
from bayesian_transformer.hf._models.embeddings import WordEmbeddings
from bayesian_transformer.hf._models.ngrams import ByteNgrams, NgramPath
from bayesian_transformer.hf._models.pooling import PoolingLayer
from bayesian_transformer.hf._predict.inputs import check_ids
from bayesian_transformer.hf._predict.predictor import fitted_parts
from bayesian_transformer.hf._predict.unfamiliarity import ByteCounts, TokenCounts
from bayesian_transformer.hf._tasks.entries import read_config
from bayesian_transformer.hf._tasks.head import new_head
from bayesian_transformer.hf._tasks.tasks import Tasks

_SINCE_VERSION_2 = re.compile(
    r"\.(averaging\.(format_version|spread)|token_head\.\w+|moments\.state)$|^review\.seal$"
)


@dataclasses.dataclass
class ClassifierOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    uncertainty: dict[str, Tensor] | None = None


class Network(Adaptable, PreTrainedModel):
    config_class = BayesianTransformerConfig
    config: BayesianTransformerConfig
    base_model_prefix = "bayesian_transformer"
    accepts_loss_kwargs = True  # Trainer then passes num_items_in_batch.
    _keep_in_fp32_modules_strict = (  # type: ignore[assignment]
        *("moments.state", "generator.tau", "calibrator"),
        *("ngrams.weight", "ngrams.bias", "ngrams.mix", "table.largest"),
    )
    supports_gradient_checkpointing = True
    _no_split_modules = ["BayesianExpectationTransformerLayer", "PoolingLayer"]  # noqa: RUF012

    embeddings: WordEmbeddings
    layers: Any  # a ModuleList of Bayesian layers
    dropout: nn.Dropout
    classifier: nn.Linear
    ngrams: NgramPath | None
    token_counts: TokenCounts
    _tasks: Tasks
    _calibrated_logits: Callable[[Tensor], Tensor]  # from `Predictor`

    def __init__(self, config: BayesianTransformerConfig) -> None:
        stored_version = config.format_version
        if stored_version == 1:  # The caller's config still describes the caller's folder.
            config = copy.deepcopy(config)
            config.format_version = FORMAT_VERSION
        super().__init__(config)
        self._stored_version = stored_version
        self.ngrams = None
        for name, part in _new_parts(config).items():
            setattr(self, name, part)
        self._tasks = read_config(config)
        self.gradient_checkpointing = False  # transformers sets this
        self.register_load_state_dict_post_hook(_record_head_width)
        self.register_state_dict_post_hook(_count_the_whole_vocabulary)
        self.post_init()
        if self._stored_version < 2:
            self._keys_to_ignore_on_load_missing = {_SINCE_VERSION_2.pattern}
            for layer in self.layers:
                layer.self_attn.averaging.expect_version_1()

    def _init_weights(self, module: nn.Module) -> None:
        """Modules initialise themselves, apart from a table that resizing makes."""
        if isinstance(module, nn.Embedding) and module is not self.embeddings.words:
            nn.init.normal_(module.weight, std=self.config.initializer_range)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers. What the checkpoint lacks starts as in a new model."""
        load: Any = super().from_pretrained
        model, info = load(*args, output_loading_info=True, **kwargs)
        absent = [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]
        state = model.state_dict()
        if absent:  # The loader left these as raw memory.
            new = _new_parts(model.config).state_dict()
            state.update({name: new[name] for name in absent})
        if model._stored_version < 2:
            state = _as_version_1(state)
        model.load_state_dict(state)  # The loader itself runs no module's checks or upgrades.
        if "ngrams.weight" in absent or "ngrams.table.codes" in absent:
            model.ngrams, model.config.n_ngrams = None, 0
        if not set(absent).isdisjoint(name for name, _ in model.named_parameters()):
            model._forget_calibration()
            model.review.clear()
        return (model, info) if output_loading_info else model

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.words

    def _depth(self) -> int:
        return len(self.layers)

    def _attentions(self) -> list[Any]:
        return [layer.self_attn for layer in self.layers]

    def _refuse_compressed(self, action: str) -> None:
        if self.config.compressed_words is not None:
            raise ValueError(f"{action} needs the full tables; call hf.decompress(model) first")

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_compressed("resize_token_embeddings")
        return super().resize_token_embeddings(*args, **kwargs)

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings.words = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        return_uncertainty: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> ClassifierOutput | tuple[Any, ...]:
        """`logits` (B, num_labels) from the mean of the passes, and the `loss`.

        In `eval()`, any n-grams' logits are mixed in, and the fitted temperature applies.

        `return_uncertainty` adds the last layer's own `uncertainty`. `token_type_ids` is ignored.
        """
        if output_attentions or output_hidden_states:
            name = "output_attentions" if output_attentions else "output_hidden_states"
            raise ValueError(f"{name} is True; expected False, as the classifier returns neither")
        if input_ids is not None or inputs_embeds is None:
            check_ids(input_ids, self.config.vocab_size)
        x, masks = self._embed(input_ids, attention_mask, inputs_embeds)
        table = None if labels is None else self._tasks.read(labels, len(x))
        if table is not None and self.training and torch.is_grad_enabled():
            x = self._made_harder(x, masks, table)
        scored = return_uncertainty or labels is not None
        out = self._encode(self.layers, x, masks, uncertainty=scored)
        logits, deviations = self._tasks.split(self.classifier(self.dropout(out["hidden_states"])))
        if self.ngrams is not None and not self.training:
            logits = self.ngrams.mixed(logits, self.ngrams(input_ids, masks.real))
        logits, loss = self._calibrated_logits(logits), None
        if labels is not None and table is not None:
            by_row = self._losses(logits, deviations, out["uncertainty"], table)
            loss = self._tasks.mean(by_row, labels, num_items_in_batch)
        uncertainty = out["uncertainty"] if return_uncertainty else None
        output = ClassifierOutput(loss, self._tasks.in_units(logits), uncertainty)
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return output if as_dict else output.to_tuple()

    def _embed(
        self, ids: Any, mask: Tensor | None, words: Tensor | None = None, read: bool = False
    ) -> tuple[Tensor, Masks]:
        """Unless `predict` has `read` them, ids without a mask may hold padding."""
        if words is not None:
            self._check_embeddings(ids, words)
        if mask is None and ids is not None and self.config.pad_token_id is not None and not read:
            mask = ids != self.config.pad_token_id
        masks = read_mask(mask, ids if words is None else words, self.config.n_heads)
        x = self.embeddings(ids, masks.real, words)
        return x if self.config.compressed_words is None else x.to(self.dtype), masks

    def _check_embeddings(self, ids: Tensor | None, words: Tensor) -> None:
        self.layers[0]._check_input("inputs_embeds", words, dims=(3,))
        if ids is None and (self.config.n_pairs or self.config.n_ngrams):
            raise ValueError(
                "inputs_embeds came without input_ids, which the model's pairs and n-grams need; "
                "pass both"
            )
        if ids is not None and ids.shape != words.shape[:2]:
            raise ValueError(
                f"inputs_embeds has shape {tuple(words.shape)}; expected it to start with that of "
                f"input_ids, {tuple(ids.shape)}"
            )

    def _made_harder(self, x: Tensor, masks: Masks, table: Tensor) -> Tensor:
        if not (norm := self.config.adversarial_norm):
            return x
        if distributed.is_sharded(self.layers[-1]):  # It reshards after any backward pass.
            raise ValueError(f"adversarial_norm is {norm}, which FSDP cannot run; use DDP, or 0")

        def classify(x: Tensor, real: Tensor | None) -> Tensor:
            own = Masks() if real is None else Masks.of_padding(real)
            return self.classifier(self._encode(self.layers, x, own)["hidden_states"])

        losses = self._tasks.losses
        return x + adversarial_shift(self.layers, classify, x, masks.real, table, norm, losses)

    def _encode(
        self, layers: Any, x: Tensor, masks: Masks, uncertainty: bool = False, passes: bool = False
    ) -> dict[str, Any]:
        """What the last of the layers returns."""
        *earlier, last = layers
        for layer in earlier:
            x = self._run_layer(layer, x, masks)["hidden_states"]
        return self._run_layer(last, x, masks, uncertainty, passes)

    def _run_layer(self, layer: nn.Module, *inputs: Any) -> dict[str, Any]:
        if self.gradient_checkpointing and self.training:
            # Whatever was asked for: the reentrant kind would detach the tensors in the dict.
            checkpoint: Any = self._gradient_checkpointing_func
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)

    def _losses(
        self, logits: Tensor, deviations: Tensor, uncertainty: dict[str, Tensor], table: Tensor
    ) -> Tensor:
        """Every term is charged per row, so that accumulated batches add up to the large one."""
        auxiliary = sum(x for layer in self.layers for x in layer.get_auxiliary_losses().values())
        expected = self._tasks.expected_losses(logits, deviations)
        of_head = uncertainty_loss(uncertainty, losses=expected, reduction="none")
        by_row = (
            self._tasks.losses(logits, table, deviations if self.training else None)
            + self.config.uncertainty_loss_weight * of_head
            + self.config.auxiliary_loss_weight * auxiliary
        )
        return by_row * ~table.isnan().all(1)

    def make_optimizer(
        self,
        lr: float = 2e-3,
        *,
        embedding_lr: float = 1e-2,
        embedding_eps: float = 1e-3,
        **rates: float,
    ) -> torch.optim.AdamW:
        """AdamW with a rate for each kind of weight, for `Trainer(optimizers=(this, None))`.

        `embedding_eps` is far above a rare word's gradient, or Adam would memorise such words.
        `rates` go to `parameter_groups`: `permutation_lr`, `bias_lr` and `weight_decay` (0).
        """
        self._refuse_compressed("make_optimizer")
        tables = embedding_groups(
            self.embeddings.words.weight, self.embeddings.pairs, embedding_lr, embedding_eps
        )
        taken = {p for group in tables for p in group["params"]}
        groups = parameter_groups(self, lr=lr, **rates)
        for group in groups:
            group["params"] = [p for p in group["params"] if p not in taken]
        return TableAdamW(groups + tables)


def _as_version_1(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without what the loader had no entry for, even in a layer that the checkpoint lacks."""
    versions = [
        name for name in state if re.fullmatch(r"(layers\.\d+|review)\.format_version", name)
    ]
    kept = {name: x for name, x in state.items() if not _SINCE_VERSION_2.search(name)}
    return kept | dict.fromkeys(versions, torch.tensor(1))


def _count_the_whole_vocabulary(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A loader sizes the counts by the config, which resizing the embeddings changes."""
    name = f"{prefix}token_counts.tokens"
    if name in state and (more := model.config.vocab_size - len(state[name])):
        state[name] = nn.functional.pad(state[name], (0, more))


def _record_head_width(model: Any, _: Any) -> None:
    model.config.loss_head_width = model.layers[-1].config.loss_head_width


def _new_parts(config: Any) -> nn.ModuleDict:
    settings, tasks = checked_layer_config(config), read_config(config)
    earlier = [BayesianExpectationTransformerLayer(settings) for _ in range(config.n_layers - 1)]
    last = PoolingLayer(settings)
    if config.attention_dropout is not None:
        for layer in (*earlier, last):
            layer.self_attn.averaging.dropout_p = config.attention_dropout
    parts = {
        "embeddings": WordEmbeddings(config),
        "layers": nn.ModuleList([*earlier, last]),
        "dropout": nn.Dropout(settings.dropout),
        "classifier": new_head(last.linear1.out_features, tasks),
        **fitted_parts(tasks),
    }
    return nn.ModuleDict(parts | fitted_tables(config, tasks))


def fitted_tables(config: Any, tasks: Tasks) -> dict[str, Any]:
    """Empty, in the config's sizes and precision."""
    full = config.compressed_words is None
    parts: dict[str, Any] = {
        "token_counts": (TokenCounts if full else ByteCounts)(config.vocab_size)
    }
    if config.n_ngrams:
        kind = NgramPath if full else ByteNgrams
        parts["ngrams"] = kind(config.n_ngrams, tasks.width, len(tasks))
    return parts
