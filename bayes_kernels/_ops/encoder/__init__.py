"""A whole layer's inference in one call, for the CPU, where a short text is bound by Python.

It runs the other ops' kernels, after one check of its own and without the dispatcher. It is no op
of PyTorch's: whatever traces, transforms or watches a call gets the layer's ordinary steps.
"""
