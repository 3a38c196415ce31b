"""Calibrated predictions, for any model that gives logits for each pass."""
