"""The limits on sizes, far above real use. docs/limits.md lists them for users."""

SIDE = 2**30  # tokens, rows or columns: kernels hold their indices in 32 bits
MATRICES = 2**31 - 1  # in one call: a word of the random counter numbers them
RESULT_ELEMENTS = 2**33  # of Sinkhorn's samples, and of a table of weights
ORDER_LOGITS = 2**27  # k_permutations * n_positions**2

# Counts that users type, by the name that they have in every function and config.
COUNTS = {
    "batch_size": 2**20,
    "d_ff": 2**18,
    "d_features": 2**18,
    "d_model": 2**14,
    "k": 2**16,
    "k_permutations": 2**10,
    "loss_head_width": 2**14,
    "max_pairs": 2**24,
    "n_bins": 2**20,
    "n_iters": 2**20,
    "n_layers": 2**10,
    "n_ngrams": 2**24,
    "n_pairs": 2**24,
    "n_positions": 2**12,
    "n_samples": 2**20,
    "num_labels": 2**20,
    "radius": 2**16,
    "vocab_size": 2**24,
    "width": 2**14,
}


def check(name: str, value: int, most: int | None = None) -> None:
    """A count that is not in the table has no limit but `most`."""
    most = COUNTS.get(name) if most is None else most
    if most is not None and value > most:
        raise ValueError(f"{name} is {value}; the limit is {most:,}")
