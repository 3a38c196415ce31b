"""Pretrained encoders with permuted attention."""
