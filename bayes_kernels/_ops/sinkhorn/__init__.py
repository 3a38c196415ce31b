"""`sinkhorn` and `gumbel_sinkhorn`: transport plans, relaxed permutations, and samples of them."""

BACKENDS = ("cpu", "triton", "cuda")
