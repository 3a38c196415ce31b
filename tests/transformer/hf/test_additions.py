"""The classifier's pairs, adversarial training and n-grams."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayes_kernels._private import Moments
from bayesian_transformer._training.adversarial import adversarial_shift
from bayesian_transformer._training.optimizer import TableAdamW
from bayesian_transformer.hf._models import hashing, ngrams
from bayesian_transformer.hf._tasks.tasks import Tasks
from tests.transformer.hf.toy import (
    make_model,
    make_trainer,
    ngram_features,
    random_ids,
    transformers,
)

load = transformers.AutoModelForSequenceClassification.from_pretrained


def ordered(count, classes=3):
    """Texts in which only the order of three tokens tells the class."""
    ids, labels = torch.randint(10, 30, (count, 9)), torch.arange(count) % classes
    ids[:, 3:6] = torch.tensor([[4, 5, 6], [6, 5, 4], [5, 4, 6]])[labels]
    return ids, labels


def test_buckets_never_change_and_skip_padding():
    ids, real = torch.tensor([[9, 7, 9, 30521, 2]]), torch.tensor([[0, 1, 0, 1, 1]]).bool()

    def bucket(*run):
        state = 0
        for token in run:
            state = (state + token + 1) * 1583458089 % 2147483647
        return state % 16777216

    assert [x[0].tolist() for x in hashing.run_buckets(ids, real, 3)] == [
        [-1, bucket(7), -1, bucket(30521), bucket(2)],
        [-1, -1, -1, bucket(7, 30521), bucket(30521, 2)],
        [-1, -1, -1, -1, bucket(7, 30521, 2)],
    ]


def test_the_commonest_repeated_pairs_get_rows_that_start_at_zero():
    model, ids = make_model().eval(), torch.tensor([[1, 2, 3, 4, 5]])
    before = model(ids).logits
    model.fit_pairs([[1, 2]] * 4 + [[3, 4]] * 3 + [[2, 3]] * 2 + [[4, 5]], max_pairs=2)
    assert model.config.n_pairs == 2 and torch.equal(model(ids).logits, before)
    model.embeddings.pairs.weight.data[1:] = 1
    assert model.embeddings.pairs(ids, None)[0, :, 0].tolist() == [0, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="embeddings for 2 pairs"):
        model.fit_pairs(ids)


@pytest.mark.parametrize("sparse", [False, True])
def test_rows_step_as_in_sparse_adam(sparse):
    ours, theirs = nn.Embedding(9, 4, sparse=sparse), nn.Embedding(9, 4, sparse=True)
    theirs.load_state_dict(ours.state_dict())
    settings, other = {"lr": 0.1, "eps": 1e-3}, nn.Parameter(torch.ones(2))
    groups = [{"params": [other]}, {"params": [ours.weight], "by_row": True, **settings}]
    optimizers = TableAdamW(groups), torch.optim.SparseAdam(theirs.parameters(), **settings)
    for rows in torch.randint(9, (6, 4)):
        for table, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            (table(rows).sin().sum() + other.sum()).backward()
            optimizer.step()
        optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert other[0].item() == pytest.approx(1 - 6e-3, abs=1e-4)


def test_every_second_text_moves_up_its_gradient_by_the_norm():
    head, x, labels = nn.Linear(4, 3), torch.randn(6, 5, 4), torch.tensor([0, 1, 2, 0, -100, -100])

    def classify(x, _):
        return head(x.sin()).mean(1)

    (slope,) = torch.autograd.grad(F.cross_entropy(classify(x.requires_grad_(), None), labels), x)
    expected, seen = 1.5 * F.normalize(slope.flatten(1)).view_as(x), set()
    for _ in range(12):
        shift = adversarial_shift(head, classify, x, None, labels, 1.5)
        seen.add(first := int(shift[1].any()))
        torch.testing.assert_close(shift[first::2], expected[first::2])
        assert not shift[1 - first :: 2].any()
    assert (
        seen == {0, 1} and head.training and head.weight.requires_grad and head.weight.grad is None
    )


def test_adversarial_training_raises_the_training_loss_alone_and_counts_texts_once():
    still = {"dropout": 0.0, "word_dropout": 0.0, "permutation_spread": 0.0}
    model, (ids, labels) = make_model(adversarial_norm=1.0, **still), ordered(12)
    clean = model.eval()(ids, labels=labels).loss
    assert model.train()(ids, labels=labels).loss > clean + 0.01
    assert Moments.of(model.layers[0].moments.state, 16).counts[0] == 12


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_trainer_takes_all_three(tmp_path, own_optimizer):
    model = make_model(adversarial_norm=0.3)
    options = {"max_steps": 30, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    trainer = make_trainer(model, tmp_path, 200, learning_rate=1e-3, **options)
    ids, labels = ([row[key] for row in trainer.train_dataset] for key in ("input_ids", "labels"))
    model.fit_pairs(ids)
    model.fit_ngrams(ids, labels=labels)
    trainer.optimizer = model.make_optimizer() if own_optimizer else None
    averaging = model.layers[0].self_attn.averaging
    before = averaging.scaled_bias(), averaging.generator.scores()
    trainer.train()
    assert model.embeddings.pairs.weight[1:].any() and not model.embeddings.pairs.weight[0].any()
    for now, then in zip(
        (averaging.scaled_bias(), averaging.generator.scores()), before, strict=True
    ):
        assert (now - then).abs().max() > 0.05
    result = trainer.predict(trainer.train_dataset)
    assert (result.predictions.argmax(1) == result.label_ids).mean() > 0.75


@pytest.mark.parametrize("classes", [2, 3])
def test_the_regression_is_scikit_learns(classes, monkeypatch):
    from sklearn.linear_model import LogisticRegression

    monkeypatch.setattr(ngrams, "_PENALTY", 1.0)
    texts = [torch.randint(6, (int(n),)) for n in torch.randint(1, 12, (90,))]
    labels = torch.tensor([int(text[0]) % classes for text in texts])
    has, unit = ngram_features(texts)
    path = ngrams.fit_ngrams(texts, labels[:, None], Tasks.of_classes(classes))
    found = torch.cat([path(text[None], None) for text in texts])
    assert len(path.buckets) == has.shape[1]
    assert (found.argmax(1) == labels).float().mean() > 0.6
    if classes == 2:  # Two opposite columns are one of twice the size, with half the penalty.
        inside, outside = (1 + has[labels == c].sum(0) for c in (1, 0))
        ratios = (inside / (1 + inside.sum())).log() - (outside / (1 + outside.sum())).log()
        x = unit * ratios
        x = F.pad(x, (0, 1), value=1).numpy()
        exact = LogisticRegression(C=2, fit_intercept=False, tol=1e-8).fit(x, labels.numpy())
        assert found.diff()[:, 0].tolist() == pytest.approx(exact.decision_function(x), abs=5e-3)


def test_the_mix_finds_each_sources_weight():
    first, second = torch.randn(2, 4000, 3)
    labels = (2 * first + 0.3 * second).softmax(1).multinomial(1)
    (task,) = Tasks.of_classes(3)
    assert ngrams.fit_mix(first, second, labels, task).tolist() == pytest.approx([2, 0.3], abs=0.12)
    assert ngrams.fit_mix(first[:3], second[:3], first[:3].argmax(1, keepdim=True), task).max() < 5


@pytest.mark.filterwarnings("ignore:No temperature is best")
def test_one_folder_holds_everything_and_every_route_agrees(tmp_path):
    model, (ids, labels) = make_model(), ordered(300)
    model.fit_pairs(ids[:200])
    model.embeddings.pairs.weight.data[1:].normal_(std=0.03)
    model.fit_ngrams(ids[:200], labels=labels[:200])
    model.calibrate(ids[200:250], labels=labels[200:250])
    model.eval().save_pretrained(tmp_path)
    loaded, ids, labels = load(tmp_path), ids[250:], labels[250:]
    out = loaded.predict(ids)
    torch.testing.assert_close(out, model.predict(ids))
    assert torch.equal(out["probs"].argmax(1), labels)

    gaps = torch.arange(14) % 3 != 0
    spaced = torch.full((50, 14), 5).masked_scatter(gaps, ids)
    torch.testing.assert_close(loaded(spaced, gaps.expand(50, 14)).logits, loaded(ids).logits)
    assert torch.equal(loaded(ids).logits.argmax(1), labels)
    assert load(tmp_path, dtype=torch.bfloat16).ngrams.weight.dtype == torch.float32
    relabelled = load(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert "ngram_logits" not in relabelled.predict(ids)
    assert model.predict([[], [4]])["probs"].isfinite().all()


def test_ngrams_need_text_and_good_labels():
    model = make_model()
    with pytest.raises(ValueError, match="no token that is in two"):
        model.fit_ngrams([[1], [2]], labels=[0, 1])
    with pytest.raises(ValueError, match=r"labels must lie in \[0, 2\]"):
        model.fit_ngrams(random_ids(2, 9), labels=[0, 3])
