"""`fused_linear`: a linear map with the elementwise work that surrounds it in a layer."""

BACKENDS = ("cpu", "triton")
IN_PYTORCH = ("pytorch", "reference")
