"""The held-out rows, the tokenizer and the metrics."""

import numpy as np
import pytest

from tests.workflow import tickets  # noqa: F401  (it skips without the extra)

# isort: split
from bayesian_transformer._data.tasks import Task
from bayesian_transformer._workflow import metrics, tokens
from bayesian_transformer._workflow.answers import Answers
from bayesian_transformer._workflow.holdout import hold_out
from bayesian_transformer._workflow.rows import Labelled
from bayesian_transformer._workflow.stopping import Stopping


@pytest.mark.parametrize("seed", range(4))
def test_each_row_has_one_use_and_copies_stay_on_one_side(seed):
    rng = np.random.default_rng(seed)
    numbers = np.concatenate([rng.integers(400, size=900), np.full(100, 400), [401]])
    texts = [rng.choice([f"text {x}", f" TEXT  {x}"]) for x in numbers]
    targets = np.where(numbers == 401, 2.0, numbers % 2)[:, None]
    texts[0], targets[1] = " ", np.nan
    parts = hold_out(Labelled(texts, [Task("y", "class", ["a", "b", "c"])], targets), seed)
    assert sorted(np.concatenate(parts)) == list(range(len(texts)))
    assert (parts.blank.tolist(), parts.unlabelled.tolist()) == ([0], [1])
    held = numbers[np.concatenate(parts[1:4])]
    assert len(set(held)) == len(held) > 70 and set(numbers[parts.copies]) <= set(held)
    assert not set(held) & set(numbers[parts.training])
    assert {400, 401} <= set(numbers[parts.training])


def test_a_new_tokenizer_reads_any_script_and_spells_out_no_rare_word():
    texts = ["the printer jams"] * 5 + ["xylophonist " * 50, "a" * 100_000]
    tokenizer = tokens.new_tokenizer(texts)
    vocabulary = "".join(tokenizer.get_vocab())
    assert "printer" in vocabulary and "xylophonist" not in vocabulary
    ids = [x.tolist() for x in tokens.Encoder(tokenizer)(["สวัสดี", "😀", "😡", "[PAD] [SEP]", ""])]
    assert len({tuple(x) for x in ids}) == 5 and ids[4] == [1, 2]
    assert min(ids[3][1:-1]) > 2


def test_the_figures_equal_scikit_learns():
    from sklearn import metrics as theirs

    rng = np.random.default_rng(0)
    probs, flags = rng.dirichlet([1] * 3, 200), rng.random(200) < 0.3
    found, classes = Answers(probs, rng.random(200), flags), rng.integers(3, size=200)
    ours = metrics.summary(Task("y", "class", list("abc")), found, classes[:, None].astype(float))
    guesses = probs.argmax(1)
    assert ours["macro_f1"] == pytest.approx(theirs.f1_score(classes, guesses, average="macro"))
    assert ours["nll"] == pytest.approx(theirs.log_loss(classes, probs))
    assert ours["error_when_answered"] == pytest.approx((guesses != classes)[~flags].mean())
    labels = rng.random((200, 3)) < 0.4
    ours = metrics.summary(Task("y", "labels", list("abc")), found, labels.astype(float))
    assert ours["micro_f1"] == pytest.approx(theirs.f1_score(labels, probs > 0.5, average="micro"))
    assert ours["accuracy"] == pytest.approx(theirs.accuracy_score(labels, probs > 0.5))


def test_training_stops_after_three_epochs_without_a_gain():
    stopping, history = Stopping(None, None, 6), [{"held_out_loss": x} for x in (3, 1, 2, 1, 2)]
    assert [stopping.is_over(history[:at]) for at in range(6)] == [False] * 5 + [True]
