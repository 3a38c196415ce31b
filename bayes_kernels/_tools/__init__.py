"""The commands of `python -m bayes_kernels`."""
