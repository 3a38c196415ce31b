"""Ctrl-C during a native call."""

import sys

import pytest

from tests import processes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no native kernels")

# Costs of rank one are the solver's worst case: these would take minutes.
SCRIPT = """
import os, signal, threading, torch
from bayes_kernels import gumbel_sinkhorn, linear_assignment, sinkhorn

def press_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()

def costs(n):
    return torch.outer(torch.arange(n), torch.arange(n)).float()

def hard(cost):
    return gumbel_sinkhorn(-cost, hard=True, noise_scale=0)

def soft(cost):
    return sinkhorn(torch.zeros_like(cost[:2000, :2000]), n_iters=2**20)

signal.signal(signal.SIGINT, signal.default_int_handler)
large = costs(8000)
for solve in (linear_assignment, hard, soft):
    solve(costs(2))
    signal.alarm(60)  # ends a call that ignores the key
    press_soon()
    try:
        solve(large)
        print("finished")
    except KeyboardInterrupt:
        print("stopped")

signal.signal(signal.SIGINT, lambda *_: print("noted"))
press_soon()
print("right" if linear_assignment(costs(1500)).equal(torch.arange(1500).flip(0)) else "wrong")
"""


def test_a_long_call_stops_and_a_handler_that_returns_gets_the_whole_result():
    assert sorted(processes.run("-c", SCRIPT).split()[-5:]) == ["noted", "right", *["stopped"] * 3]
