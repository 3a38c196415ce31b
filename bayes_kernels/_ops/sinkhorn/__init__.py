"""`sinkhorn` and `gumbel_sinkhorn`: relaxed permutations, and samples of them."""

BACKENDS = ("cpu", "triton", "cuda")
