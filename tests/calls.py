"""Lists the PyTorch calls and native kernels of some work. On a GPU each would be a launch."""

import torch


def calls(work):
    """Those inside our ops are included. Views and allocations, which launch nothing, are not."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [name for event in profile.events() if not event.cpu_parent for name in _below(event)]


def _below(event):
    namespace, _, name = event.name.partition("::")
    if namespace == "aten" and not _is_view(name):
        return [] if "empty" in name or name == "promote_types" else [event.name]
    # An op shows again inside itself as it passes autograd.
    again = event.cpu_parent and event.cpu_parent.name == event.name
    own = [event.name] if namespace.startswith("bayes_kernels") and not again else []
    return own + [name for child in event.cpu_children for name in _below(child)]


def _is_view(name):
    """`to` and `reshape` count as views. A copy that one of them makes is a call inside it."""
    op = getattr(torch.ops.aten, name)
    return getattr(op, op.overloads()[0]).is_view
