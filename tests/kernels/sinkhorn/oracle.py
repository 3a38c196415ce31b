"""The definitions in NumPy and log-domain PyTorch, sharing no code with the package."""

import math

import numpy as np
import torch

from tests.kernels.philox import philox


def gumbel_noise(key, shape):
    """float64 noise of shape (samples, matrices, r, c), for a key of two words."""
    s, m, i, j = np.indices(shape, dtype=np.uint64)
    words = philox([j, i // 4, m, s], key)
    word = np.choose((i % 4).astype(int), words)
    return torch.from_numpy(-np.log(-np.log((word // 512 + 0.5) / 2**23)))


def sinkhorn(scores, tau=1.0, n_iters=20, sizes=None):
    """Computes in the dtype of the scores."""
    if sizes is not None:
        blocks = [
            torch.nn.functional.pad(sinkhorn(x[:n, :n], tau, n_iters), (0, len(x) - n) * 2)
            for x, n in zip(scores, sizes.tolist(), strict=True)
        ]
        return torch.stack(blocks)
    logs = scores / tau
    for _ in range(n_iters):
        logs = logs.log_softmax(-1).log_softmax(-2)
    return logs.exp()


def transport(scores, a, b, tau=1.0, n_iters=20, log=False):
    """One matrix with positive sums, by potentials in the log domain."""
    logs, g = scores / tau, torch.zeros_like(b)
    for _ in range(n_iters):
        f = a.log() - (logs + g).logsumexp(1)
        g = b.log() - (logs + f[:, None]).logsumexp(0)
    logs = logs + f[:, None] + g
    return logs if log else logs.exp()


def transport_by_scaling(scores, a, b, tau=1.0, n_iters=20, log=False):
    """The same by scaling vectors, which take sums of 0 too, but need a moderate `tau`."""
    kernel, v = (scores / tau).exp(), torch.ones_like(b)
    for _ in range(n_iters):
        u = a / (kernel @ v)
        v = b / (u @ kernel)
    plan = u[:, None] * kernel * v
    return plan.masked_fill(plan == 0, 1).log().masked_fill(plan == 0, -math.inf) if log else plan


def has_better_matching(cost, columns, tolerance=0.0):
    """Whether moving rows round a cycle, or to a free column, lowers the cost (Floyd-Warshall).

    `cost` is one (r, c) matrix with r <= c. Each move must gain more than `tolerance`.
    """
    cost, columns = cost.double().cpu().numpy(), columns.cpu().numpy()
    own = cost[np.arange(len(cost)), columns]
    if (own == math.inf).any():
        return True
    change = np.zeros((cost.shape[1],) * 2)  # a free column's absent row moves for nothing
    change[columns] = cost - own[:, None] + tolerance
    for via in range(len(change)):
        change = np.minimum(change, change[:, via, None] + change[via])
        if (change.diagonal() < 0).any():
            return True
    return False
