"""The examples of matching and clustering do what the manual says."""

import re

import pytest

from examples import balanced_clusters, match_points


def figures(example, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    example.main(["--plot", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    lines = capsys.readouterr().out.splitlines()
    return [[float(x) for x in re.findall(r"\d[\d.]*", line)] for line in lines]


def test_points_without_a_partner_are_left_out(tmp_path, capsys):
    (precision, recall), (forced_precision, _) = figures(match_points, tmp_path, capsys)
    assert precision > 95 and recall > 90 and forced_precision < 67


def test_the_clusters_are_of_equal_size(tmp_path, capsys):
    plain, balanced = figures(balanced_clusters, tmp_path, capsys)
    assert min(plain) < 300 and all(abs(size - 500) < 15 for size in balanced)
