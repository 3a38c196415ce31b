"""The detector learns from sets of any size, in any order."""

import pytest
import torch

from examples import set_prediction


def test_the_loss_ignores_the_order_of_the_guesses_and_the_padding():
    pixels, spots, counts = set_prediction.pictures(32)
    places, logits = set_prediction.Detector()(pixels)
    real = (torch.arange(spots.shape[1]) < counts.unsqueeze(1)).unsqueeze(2)
    torch.testing.assert_close(
        set_prediction.set_loss(places.flip(1), logits.flip(1), spots * real, counts),
        set_prediction.set_loss(places, logits, spots, counts),
    )


def test_the_command_trains_and_reports(capsys):
    set_prediction.main(["--steps", "150", "--tests", "200"])
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 40


def test_bad_arguments_are_refused_before_training(capsys):
    with pytest.raises(SystemExit):
        set_prediction.main(["--steps", "0"])
    assert "error: --steps " in capsys.readouterr().err
