import json

import pytest

from tests import timings

TINY = {"d_model": 16, "n_heads": 2, "epochs": 2, "lr": 0.01, "validation_share": 0.25}
TINY |= {"adversarial_norm": 0.1, "word_dropout": 0.1}
TINY |= {"standard": {"positions": "none", "word_dropout": 0.2}}


@pytest.fixture(scope="module")
def toy_arguments(tmp_path_factory):
    """Options for a generated three-class set, sorted by label as IMDB is, and a tiny recipe."""
    from tests.transformer.hf.toy import CUES, make_rows, make_tokenizer

    datasets = pytest.importorskip("datasets")
    for module in ("matplotlib", "optuna"):
        pytest.importorskip(module)
    root = tmp_path_factory.mktemp("toy")
    make_tokenizer().save_pretrained(root / "tokenizer")
    for seed, (split, count) in enumerate({"train": 400, "test": 90}.items()):
        texts, labels = make_rows(count, seed)
        rows = [{"text": x, "label": CUES[y]} for y, x in sorted(zip(labels, texts, strict=True))]
        datasets.Dataset.from_list(rows).to_parquet(root / "data" / f"{split}.parquet")
    (root / "recipe.json").write_text(json.dumps(TINY))
    options = {"--data": "data", "--tokenizer": "tokenizer", "--recipe": "recipe.json"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", root / "cache")
        timings.shorten(patch)
        yield [word for option, name in options.items() for word in (option, str(root / name))]
