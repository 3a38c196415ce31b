"""Training with the package alone."""

import errno

import pytest
import torch

from tests.transformer.hf.toy import CUES, make_rows, make_tokenizer

pytest.importorskip("tqdm")

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import training
from bayesian_transformer._workflow.recipe import (
    ClassifierRecipe,
    classifier_config,
    new_classifier,
)

RECIPE = ClassifierRecipe(d_model=16, n_heads=2, epochs=2, lr=0.01, adversarial_norm=0.2)


def trained(recipe=RECIPE, **options):
    tokenizer, (strings, labels) = make_tokenizer(), make_rows(400)
    ids = [torch.tensor(row) for row in tokenizer(strings).input_ids]
    texts, validation = Texts(ids, torch.tensor(labels), strings).split(0.25)
    torch.manual_seed(0)
    model = new_classifier(recipe, classifier_config(recipe, tokenizer, CUES))
    model.fit_pairs(texts.ids)
    history = training.train(model, texts, recipe, 0, title="toy", validation=validation, **options)
    return model, history


@pytest.mark.parametrize("window", [0, 4])
def test_an_epoch_has_a_window_of_each_row_once(window):
    ids = [10 * row + torch.arange(1 + row % 7) for row in range(50)]
    seen, starts, recipe = [], set(), RECIPE.with_changes({"batch_size": 8, "window": window})
    for padded, real, labels in training.batches(Texts(ids, torch.arange(50), [""] * 50), recipe):
        real = torch.ones_like(padded).bool() if real is None else real
        for row, kept, label in zip(padded, real, labels.tolist(), strict=True):
            starts.add(start := int(row[0] % 10))
            assert row[kept].equal(ids[label][start:][: window or None])
            assert kept.sum() == min(len(ids[label]), window or 7)
            seen.append(label)
    assert sorted(seen) == list(range(50)) != seen
    assert starts == set(range(4 if window else 1))


def test_it_learns_and_an_interrupted_run_ends_with_the_same_weights(tmp_path, monkeypatch):
    whole, history = trained()
    assert len(history) == 2 and history[-1]["validation_accuracy"] > 0.7
    steps, step = iter(range(13)), training.step  # an epoch has 10
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(training, "step", lambda *args: (next(steps), step(*args))[1])
        trained(checkpoint=tmp_path / "checkpoint.pt")
    resumed, _ = trained(checkpoint=tmp_path / "checkpoint.pt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.pt"
    trained(RECIPE.with_changes({"epochs": 1}), checkpoint=path)
    before = path.read_bytes()

    def fill_up(content, file):
        file.write(b"a part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(DataError, match=r"checkpoint\.pt: No space left on device"):
        trained(checkpoint=path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_diverging_run_and_a_damaged_checkpoint_are_named(tmp_path):
    with pytest.raises(DataError, match="the loss is nan; lower the recipe's rates"):
        trained(RECIPE.with_changes({"lr": 1e30}))
    (tmp_path / "checkpoint.pt").write_text("cut")
    with pytest.raises(DataError, match=r"cannot resume from .*checkpoint\.pt"):
        trained(checkpoint=tmp_path / "checkpoint.pt")
