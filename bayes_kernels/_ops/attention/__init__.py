"""`permuted_attention`: attention under k orders of the tokens, for the price of one."""

BACKENDS = ("cpu", "triton")
