"""`pooled_linear`: a linear map, then each feature's maximum over the real tokens."""

BACKENDS = ("cpu", "triton")
