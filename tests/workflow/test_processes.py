"""The commands under `torchrun`."""

import json

import pytest

from tests import processes
from tests.workflow import tickets

pytestmark = pytest.mark.slow
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "--local-addr")
TORCHRUN += ("127.0.0.1", "-m", "bayesian_transformer")


def test_two_processes_train_and_predict_what_one_does(tmp_path):
    model, data = tmp_path / "model", tickets.write(tmp_path / "a.csv", tickets.rows(422))
    printed = processes.run(*TORCHRUN, "train", data, "--output", model, "--epochs", 3)
    assert printed.count("Saved to") == 1
    report = json.loads((model / "report.json").read_text("utf-8"))
    assert report["tasks"]["label"]["model"]["accuracy"] > 0.95
    assert report["epochs"][-1]["held_out_loss"] < report["epochs"][0]["held_out_loss"]

    new = tickets.write(tmp_path / "b.csv", tickets.rows(17_000, seed=1))  # three batches
    processes.run(*TORCHRUN, "predict", model, new, "--output", tmp_path / "two.csv")
    tickets.run("predict", model, new, "--output", tmp_path / "one.csv")
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()
