"""`linear_assignment`: exact minimum-cost matchings, in batches."""

BACKENDS = ("cpu", "triton", "cuda")
