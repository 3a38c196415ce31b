"""Running moments of a layer's output, and the scores that are distances from them.

The three ops are `batch_moments`, `merged_moments` and `distance_scores`. None has a gradient.
"""

BACKENDS = ("cpu", "triton")
