"""The Sinkhorn network learns to sort."""

import pytest
import torch

from examples import sort_numbers


def test_training_removes_every_error():
    numbers = torch.rand(200, 20)
    assert sort_numbers.misplaced(sort_numbers.Sorter(20), numbers).float().mean() > 0.5
    model, losses = sort_numbers.train(20, steps=150)
    assert losses[-1] < losses[0] / 10
    assert not sort_numbers.misplaced(model, numbers).any()


def test_the_command_reports_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    path = tmp_path / "sorted.png"
    sort_numbers.main(["--sizes", "5", "--steps", "60", "--tests", "50", "--plot", str(path)])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["5", "0", "0"]
    assert path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", [["--sizes", "5", "0"], ["--plot", "missing/folder.png"]])
def test_bad_arguments_are_refused_before_training(arguments, capsys):
    with pytest.raises(SystemExit):
        sort_numbers.main(arguments)
    assert f"error: {arguments[0]} " in capsys.readouterr().err
