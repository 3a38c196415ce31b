"""Comparisons with the float64 reference, for `check`, `tune` and an op's first use on a card."""
