"""Each peer joins its case's table, once it has shown that it computes the same thing."""

import numpy as np
import pytest
import torch

from bayes_kernels import linear_assignment
from bayes_kernels import sinkhorn as our_sinkhorn
from bayes_kernels._tools.bench import assignment, sinkhorn
from bayes_kernels._tools.bench.case import Settings
from benchmarks.sinkhorn_peers import ASSIGNMENT_PEERS, SINKHORN_PEERS

SETTINGS = Settings("cuda" if torch.cuda.is_available() else "cpu")
MODULES = {"pygmtools": "pygmtools", "POT": "ot", "torch.compile": "torch", "lapx": "lap"}


def require(peer):
    pytest.importorskip(MODULES[peer.split(",")[0]], reason="needs the peers extra")


def names(case):
    return case.name


@pytest.mark.parametrize("peer", SINKHORN_PEERS)
@pytest.mark.parametrize("case", list(sinkhorn.cases(SETTINGS, SINKHORN_PEERS)), ids=names)
def test_sinkhorn_peer(timed, case, peer):
    require(peer)
    scores = 4 * torch.randn(2, 8, 8, device=SETTINGS.device)
    torch.testing.assert_close(SINKHORN_PEERS[peer](scores, False), our_sinkhorn(scores))
    timed(case, case.prepare().baselines[peer])


@pytest.mark.parametrize("peer", ASSIGNMENT_PEERS)
@pytest.mark.parametrize("case", list(assignment.cases(SETTINGS, ASSIGNMENT_PEERS)), ids=names)
def test_assignment_peer(timed, case, peer):
    require(peer)
    costs = torch.randn(2, 8, 8)
    assert np.array_equal(ASSIGNMENT_PEERS[peer](costs.numpy()), linear_assignment(costs))
    timed(case, case.prepare().baselines[peer])
