"""`pooled_passes`: all that follows the attention of a pooling layer, for each pass and their mean.

It has no gradient.
"""

BACKENDS = ("cpu",)
