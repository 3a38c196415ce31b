import pytest

from examples import hidden_order, swap_layer


@pytest.mark.slow
def test_the_task_loss_alone_finds_a_hidden_order(tmp_path):
    learned, frozen = (hidden_order.run(0, n=16, steps=300, frozen=x) for x in (False, True))
    assert learned.accuracy > 0.85
    assert learned.in_some_pass > 0.9
    assert learned.in_average_pass > 0.5
    assert frozen.accuracy < 0.4
    pytest.importorskip("matplotlib")
    path = tmp_path / "plot.png"
    hidden_order.plot({"learned logits": [learned], "frozen logits": [frozen]}, path)
    assert path.read_bytes().startswith(b"\x89PNG")


def test_swapping_keeps_the_outputs_and_then_learns_a_spread():
    change, spread = swap_layer.main()
    assert change < 1e-5
    assert spread.min() > 1e-5


@pytest.mark.slow
def test_digits_are_learned_and_doubt_marks_the_errors():
    pytest.importorskip("sklearn")
    from examples import digits

    accuracy, kept_accuracy = digits.main(epochs=8)
    assert accuracy > 0.85
    assert 1 - kept_accuracy < 0.5 * (1 - accuracy)
