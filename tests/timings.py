"""For tests that run a benchmark, and read none of its times."""

from bayes_kernels._tools.bench import measure


def shorten(patch):
    patch.setattr(measure, "_SAMPLE_SECONDS", 0)
    patch.setattr(measure, "_FEWEST_ROUNDS", 1)
    patch.setattr(measure.gc, "collect", lambda: 0)  # slow beside a toy
