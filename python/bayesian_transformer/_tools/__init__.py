"""What this package adds to `python -m bayes_kernels bench` and `check`, through entry points."""
