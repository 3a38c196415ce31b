"""Helpers that know nothing of the layers."""
