"""The classifier's configuration."""

import dataclasses
import difflib
import inspect
import sys
from typing import Any

from transformers import PreTrainedConfig

from bayes_kernels._private import limits
from bayesian_transformer._common import validate
from bayesian_transformer._layers.config import BayesianLayerConfig
from bayesian_transformer.hf._tasks import entries
from bayesian_transformer.hf._tasks.kinds import KINDS, OneClass

FORMAT_VERSION = 2  # 1 had layers of version 1, whose head had d_model hidden units
_NEAR = 0.85  # the similarity from which an unknown key counts as a typo
# What PyTorch, transformers' other models and common scripts call our settings.
_OTHER_NAMES = {
    "num_labels": "num_classes n_classes n_class num_class output_dim",
    "n_heads": "nhead nheads n_head num_heads heads encoder_attention_heads",
    "n_layers": "num_layers nlayers layers depth encoder_layers num_encoder_layers",
    "d_model": "dim embed_dim embedding_dim embedding_size emb_dim n_embd model_dim width",
    "d_ff": "dim_feedforward ffn_dim ff_dim d_inner n_inner encoder_ffn_dim mlp_dim hidden_dim",
    "dropout": "hidden_dropout_prob hidden_dropout dropout_rate dropout_p classifier_dropout",
    "attention_dropout": "attention_probs_dropout_prob attn_pdrop attn_dropout",
    "k_permutations": "k n_permutations num_permutations passes",
    "perm_temperature": "tau",
    "pad_token_id": "padding_idx pad_idx pad_id",
    "vocab_size": "num_embeddings n_vocab ntoken",
}
_OUR_NAMES = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}


class BayesianTransformerConfig(PreTrainedConfig):
    """The keys of `BayesianLayerConfig`, and those of the classifier: see docs/huggingface.md."""

    model_type = "bayesian_transformer"
    attribute_map = {  # noqa: RUF012
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }

    def __init__(
        self,
        *,
        vocab_size: int = 30522,
        pad_token_id: int | None = 0,
        n_layers: int = 1,
        d_model: int = 128,
        n_heads: int = 4,
        d_ff: int | None = None,
        k_permutations: int = 5,
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        radius: int = 4,
        permutation_spread: float = 0.4,
        use_learned_permutations: bool = True,
        n_positions: int = 64,
        perm_temperature: float = 1.0,
        loss_head_width: int = 8,
        embedding_scale: float = 8.0,
        initializer_range: float = 0.03,
        word_dropout: float = 0.1,
        adversarial_norm: float = 0.0,
        n_pairs: int = 0,
        n_ngrams: int = 0,
        compressed_words: int | None = None,
        auxiliary_loss_weight: float = 0.05,
        uncertainty_loss_weight: float = 0.05,
        tasks: list[dict[str, Any]] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        _check_other_keys(kwargs)
        if tasks is not None:
            keys = entries.config_keys(entries.read_entries(tasks))
            tasks, kwargs = keys.pop("tasks"), keys | kwargs
        self.tasks = tasks
        self.vocab_size = vocab_size
        self.pad_token_id = pad_token_id
        self.n_layers = n_layers
        self.d_model = d_model
        self.n_heads = n_heads
        self.d_ff = d_ff
        self.k_permutations = k_permutations
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.radius = radius
        self.permutation_spread = permutation_spread
        self.use_learned_permutations = use_learned_permutations
        self.n_positions = n_positions
        self.perm_temperature = perm_temperature
        self.loss_head_width = d_model if format_version == 1 else loss_head_width
        self.embedding_scale = embedding_scale
        self.initializer_range = initializer_range
        self.word_dropout = word_dropout
        self.adversarial_norm = adversarial_norm
        self.n_pairs = n_pairs
        self.n_ngrams = n_ngrams
        self.compressed_words = compressed_words
        self.auxiliary_loss_weight = auxiliary_loss_weight
        self.uncertainty_loss_weight = uncertainty_loss_weight
        self.format_version = format_version
        super().__init__(**kwargs)
        self.d_ff = checked_layer_config(self).d_ff

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """The loaders' overrides come through here, and never reach `__init__`."""
        _check_other_keys(kwargs)
        if config_dict.get("format_version") == 1:  # which stored such keys, and ignored them
            ignored = {*_OUR_NAMES, "tasks"}
            config_dict = {key: x for key, x in config_dict.items() if key not in ignored}
        return super().from_dict(config_dict, **kwargs)


def _refuse_near_misses(given: dict[str, Any]) -> None:
    """Other unknown keys pass, since transformers and its users keep their own in a config."""
    config = BayesianTransformerConfig
    known = [*inspect.signature(config.__init__).parameters, *config.attribute_map, "num_labels"]
    for key in given:
        if key not in known and key != "task" and not key.endswith("_token_id"):
            for nearest in difflib.get_close_matches(key, known, n=1, cutoff=_NEAR):
                raise ValueError(f"config has the unknown key {key!r}; did you mean {nearest!r}?")


def _check_other_keys(given: dict[str, Any]) -> None:
    _refuse_near_misses(given)
    for key in given.keys() & _OUR_NAMES:
        raise ValueError(f"config has the key {key!r}, which is {_OUR_NAMES[key]!r} here")
    if "num_labels" in given:  # before transformers makes a name for each
        validate.count("num_labels", given["num_labels"])


def checked_layer_config(config: BayesianTransformerConfig) -> BayesianLayerConfig:
    """The layers' part. The model calls this too, since loaders change a config after making it."""
    if validate.count("format_version", config.format_version) > FORMAT_VERSION:
        raise ValueError(
            f"the saved classifier has format version {config.format_version}, but this release "
            f"reads up to {FORMAT_VERSION}. Upgrade bayes-kernels."
        )
    if config.problem_type not in (None, *(kind.problem_type for kind in KINDS.values())):
        raise ValueError(
            f"problem_type is {config.problem_type!r}; expected one of transformers' three"
        )
    one_class = config.problem_type in (None, OneClass.problem_type)
    validate.count("num_labels", config.num_labels, 2 if one_class else 1)
    entries.refuse_several_numbers(config)
    entries.read_config(config)
    validate.count("vocab_size", config.vocab_size)
    for name in ("vocab_size", "n_pairs"):
        size = validate.count(name, getattr(config, name), 0) * validate.count(
            "d_model", config.d_model
        )
        limits.check(f"{name} * d_model", size, limits.RESULT_ELEMENTS)
    validate.count("n_layers", config.n_layers)
    validate.positive("embedding_scale", config.embedding_scale)
    validate.positive("initializer_range", config.initializer_range)
    if config.attention_dropout is not None:
        validate.number("attention_dropout", config.attention_dropout, 0, 1)
    validate.number("word_dropout", config.word_dropout, 0, 1)
    validate.number("adversarial_norm", config.adversarial_norm, 0, sys.float_info.max)
    validate.count("n_ngrams", config.n_ngrams, 0)
    if (stored := config.compressed_words) is not None:
        validate.number(
            "compressed_words", validate.count("compressed_words", stored, 0), 0, config.vocab_size
        )
    validate.number("auxiliary_loss_weight", config.auxiliary_loss_weight, 0)
    validate.number("uncertainty_loss_weight", config.uncertainty_loss_weight, 0)
    keys = (field.name for field in dataclasses.fields(BayesianLayerConfig))
    return BayesianLayerConfig(
        **{key: getattr(config, key) for key in keys if hasattr(config, key)}
    )
