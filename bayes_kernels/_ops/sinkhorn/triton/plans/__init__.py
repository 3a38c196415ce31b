"""Log-domain kernels for all that the scaling vectors beside them cannot do.

That is rectangles, a pair of sizes, given sums, logarithms, errors and early stopping.
"""
