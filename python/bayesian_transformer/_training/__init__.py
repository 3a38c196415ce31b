"""Losses and optimiser groups, for any model that holds the layers."""
