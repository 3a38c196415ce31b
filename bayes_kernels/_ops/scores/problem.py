"""The state's layout, the constants, and the arguments of each op. csrc/scores repeats them."""

from typing import NamedTuple

from torch import Tensor

DECAY = 0.98  # of the old counts, at each batch
RIDGE = 1e-3  # times the mean variance
# The whitening is renewed once so much of the moments is new: in the long run, every 15 batches.
# Factoring is serial work, which at each step would cost a wide layer much of its time on a GPU.
MOST_STALE = 0.29
MOST_ROWS = 256  # of a batch's samples, and of its tokens, that enter the moments
MEAN_TOKEN_WEIGHT = 0.125  # in a sample's distance, beside the mean distance of its tokens
THRESHOLD = 2.5  # a logarithm that is so many deviations above its mean gives a score of 1
SOFTNESS = 4.0  # in deviations
LOWEST_ESTIMATE = -2.0  # in deviations: on strange input a head may claim any certainty
TINY = 1e-12


class Moments(NamedTuple):
    """Views of one flat tensor. Stream 0 is the samples' mean tokens, and 1 is the tokens.

    A batch's moments end before `whitening`. Zeros are the state that has seen nothing.
    """

    # (4, 3): count, mean and variance of the logarithms of the samples' and the tokens' distances,
    # and then of their estimates of the loss.
    levels: Tensor
    counts: Tensor  # (2,)
    mean: Tensor  # (2, d)
    covariance: Tensor  # (2, d, d)
    whitening: Tensor  # (2, d, d): the inverse Cholesky factor of the covariance plus the ridge
    stale: Tensor  # (1,): the summed shares of the batches that the whitening has not seen

    @classmethod
    def of(cls, flat: Tensor, d: int) -> "Moments":
        levels, count, mean, covariance = flat[: batch_size(d)].split([12, 2, 2 * d, 2 * d * d])
        whitening, stale = flat[batch_size(d) : state_size(d) - 1], flat[state_size(d) - 1 :]
        squares = [x.unflatten(0, (-1, d, d)) for x in (covariance, whitening)]
        return cls._make(
            [levels.unflatten(0, (4, 3)), count, mean.unflatten(0, (2, d)), *squares, stale]
        )


def batch_size(d: int) -> int:
    return 14 + 2 * d + 2 * d * d


def state_size(d: int) -> int:
    return batch_size(d) + 2 * d * d + 1


class Batch(NamedTuple):
    """Strides are arbitrary, and padding may hold anything."""

    state: Tensor  # fp32 or float64, which is what all is computed in
    tokens: Tensor  # (B, n, d)
    mask: Tensor | None  # (B, n) boolean
    estimate: Tensor | None  # (B,): of the loss. One that is not above 0 is not counted
    token_estimate: Tensor | None  # (B, n)


class Merge(NamedTuple):
    state: Tensor
    batch: Tensor
    d: int
