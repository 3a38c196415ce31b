"""A tiny classifier of each family, and a batch for it."""

import torch

from tests.transformer.hf.toy import hf, transformers
from tests.transformer.test_convert import averagings
from tests.transformer.test_layer import set_random_bias

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
WIDE = SIZES | {"intermediate_size": 24, "initializer_range": 0.3}
TEXT = WIDE | {"vocab_size": 30, "max_position_embeddings": 32}
IMAGE = {"image_size": 8, "patch_size": 2}
IDS = dict.fromkeys(("bos", "eos", "cls", "sep", "pad"), 0)
SPECIAL = {f"{name}_token_id": x for name, x in IDS.items()}
MODERN = TEXT | SPECIAL | {"local_attention": 4, "num_hidden_layers": 3}
WHISPER = {"d_model": 16, "vocab_size": 30, "num_mel_bins": 4, "max_source_positions": 9}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
WHISPER |= {"init_std": 0.3, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
WHISPER |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
WAVES = {"conv_dim": (8,), "conv_kernel": (4,), "conv_stride": (4,), "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
WAVES |= WIDE | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
# The model type, its settings, and whether the head reads the first token alone.
FAMILIES = {
    "bert": ("bert", TEXT, True),
    "distilbert": ("distilbert", TEXT | {"hidden_dim": 24}, True),
    "roberta": ("roberta", TEXT, True),
    "xlm-roberta": ("xlm-roberta", TEXT, True),
    "electra": ("electra", TEXT | {"embedding_size": 8}, True),
    "modernbert": ("modernbert", MODERN | {"classifier_pooling": "cls"}, True),
    "modernbert, mean": ("modernbert", MODERN | {"classifier_pooling": "mean"}, False),
    "vit": ("vit", WIDE | IMAGE, True),
    "dinov2": ("dinov2", SIZES | IMAGE | {"initializer_range": 0.3}, False),
    "whisper": ("whisper", WHISPER, False),
    "wav2vec2": ("wav2vec2", WAVES, False),
    "wav2vec2, all layers": ("wav2vec2", WAVES | {"use_weighted_layer_sum": True}, False),
}


def auto_of(family):
    kind = {"vit": "Image", "dinov2": "Image", "whisper": "Audio", "wav2vec2": "Audio"}
    name = f"AutoModelFor{kind.get(FAMILIES[family][0], 'Sequence')}Classification"
    return getattr(transformers, name)


def stock(family, auto=None, **changes):
    kind, settings, _ = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    return (auto or auto_of(family)).from_config(config).eval()


def biased(family, auto=None):
    model = hf.convert(stock(family, auto), permutation_spread=2, radius=2)
    for averaging in averagings(model):
        set_random_bias(averaging)
    return model


def inputs_for(model, rows=3):
    """Where there is a mask, the second row is padded."""
    name = model.main_input_name
    if name in ("pixel_values", "input_features"):
        return {name: torch.randn(rows, *((3, 8, 8) if name == "pixel_values" else (4, 18)))}
    x = torch.randint(3, 30, (rows, 9)) if name == "input_ids" else torch.randn(rows, 36)
    mask = torch.ones(x.shape, dtype=torch.long)
    mask[1:2, x.shape[1] * 5 // 9 :] = 0
    return {name: x, "attention_mask": mask}
