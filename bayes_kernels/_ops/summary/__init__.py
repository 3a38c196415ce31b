"""`pass_summary`: the passes' moments and the features, pooled over each sample's tokens."""

BACKENDS = ("cpu", "triton")
