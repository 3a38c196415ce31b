"""The child process of `_runtime/proofs.py`. Its last line is the failure, or null, in JSON."""

import json
import sys

import torch

from bayes_kernels._runtime import proofs
from bayes_kernels._tools.parity.case import judge, lacks_memory
from bayes_kernels._tools.parity.ops import CASES


def failure(op: str, backend: str, device: str) -> str | None:
    """Raises where the fault is not the kernel's, so that it is not remembered."""
    torch.ones(1, device=device)
    for case in (case for name in (op, f"gumbel_{op}") for case in CASES.get(name, ())):
        if case.proves and (cause := judge(case, backend, device, case.dtypes[0]).failure):
            if lacks_memory(cause):
                raise MemoryError(cause.partition("\n")[0])
            return f"in the case {case.name!r}, {cause.strip()[-400:]}"
    return None


if __name__ == "__main__":
    with proofs.waived():
        print(json.dumps(failure(*sys.argv[1:])))
