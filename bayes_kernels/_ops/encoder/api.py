"""The function that the layers call."""

from torch import Tensor

from bayes_kernels._ops.encoder import checks, cpu
from bayes_kernels._ops.encoder.problem import Layer, Scored, Scoring, Tokens


def encoder_inference(
    given: Tokens, layer: Layer, scoring: Scoring | None
) -> tuple[Tensor, Scored | None] | None:
    """The layer's output and scores, or None if it must take its ordinary steps.

    Ask `is_plain_inference` first.
    """
    if checks.fits(given, layer, scoring) and cpu.is_available(scoring is not None):
        return cpu.run(given, layer, scoring)
    return None
