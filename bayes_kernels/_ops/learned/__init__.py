"""`learned_orders`: a hard Gumbel-Sinkhorn sample for each pass, as attention takes it.

Its definition is made of other ops, which is also how it runs on the CPU.
"""

BACKENDS = ("triton",)
