import pytest
import torch


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """A classifier with everything fitted. Tests must not change it."""
    from tests.transformer.hf import toy

    torch.manual_seed(0)
    model, tokenizer = toy.make_model(d_model=32), toy.make_tokenizer()
    toy.make_trainer(
        model,
        tmp_path_factory.mktemp("trained"),
        rows=2400,
        callbacks=[toy.hf.TemperatureAnnealingCallback()],
        num_train_epochs=2,
        per_device_train_batch_size=32,
    ).train()
    model.fit_unfamiliarity(**tokenizer(toy.make_rows(2400)[0]))
    texts, labels = toy.make_rows(600, seed=1)
    model.calibrate(**tokenizer(texts[:300]), labels=labels[:300])
    model.fit_review_threshold(**tokenizer(texts[300:]), labels=labels[300:], max_error_rate=0.1)
    return model.eval()
