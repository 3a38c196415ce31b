"""A pytest plugin that makes Triton's interpreter as unforgiving as a GPU.

    TRITON_INTERPRET=1 python -m pytest -p tests.gpu_checks.interpreter FILE

It computes bf16 correctly, fills masked loads without `other` with garbage, and has
`memory.Launch` check every access. Triton reports a fault as an InterpreterError.
"""

import dataclasses
import os

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.gpu_checks import memory


def pytest_configure(config):
    assert os.environ.get("TRITON_INTERPRET") == "1", "set TRITON_INTERPRET=1"
    # NumPy warns about the infinities and NaNs of lanes that a kernel discards.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning")
    config.addinivalue_line("filterwarnings", "ignore:Conversion of an array:DeprecationWarning")
    _compute_bf16()
    _check_memory()
    _speed_up()


def _wrap(owner, name):
    """Replaces a method by the decorated function, which receives the original first."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **kw: new(original, *args, **kw))


def _is_bf16(x):
    return x.dtype.scalar.name == "bf16"


def _widened(x):
    if not _is_bf16(x):
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(data):
    narrow = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)


def _compute_bf16():
    """The interpreter holds bf16 as uint16, and would do integer arithmetic on it."""

    @_wrap(InterpreterBuilder, "cast_impl")
    def _(cast, self, x, dtype):
        if dtype.scalar.name == "bf16":
            return _rounded(_widened(x).data)
        return cast(self, _widened(x), dtype)

    @_wrap(InterpreterBuilder, "binary_op")
    def _(compute, self, x, y, op):
        if not _is_bf16(x):
            return compute(self, x, y, op)
        result = compute(self, _widened(x), _widened(y), op)
        return result if result.data.dtype == bool else _rounded(result.data)

    @_wrap(InterpreterBuilder, "create_dot")
    def _(dot, self, x, y, *rest):
        return dot(self, _widened(x), _widened(y), *rest)

    InterpreterBuilder.get_bf16 = lambda self, value: _rounded([value])


def _check_memory():
    launch = None

    def check(builder, kind, pointers, mask):
        addresses, active = np.broadcast_arrays(pointers.data, mask.data)
        launch.access(kind, addresses[active.astype(bool)].astype(np.int64), builder.grid_idx)

    @_wrap(GridExecutor, "_init_args_hst")
    def _(prepare, self, args, kwargs):
        nonlocal launch
        args, kwargs = prepare(self, args, kwargs)
        launch = memory.Launch([*args, *kwargs.values()])
        return args, kwargs

    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(load, self, pointers, mask, other, *rest, **options):
        check(self, "load", pointers, mask)
        if other is None:  # undefined on a GPU
            dtype = pointers.get_element_ty()
            stored = interpreter._get_np_dtype(dtype)
            garbage = np.nan if stored.kind == "f" else np.iinfo(stored).max
            other = TensorHandle(np.full(pointers.data.shape, garbage, stored), dtype)
        return load(self, pointers, mask, other, *rest, **options)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(store, self, pointers, value, mask, *rest):
        check(self, "store", pointers, mask)
        return store(self, pointers, value, mask, *rest)

    @_wrap(InterpreterBuilder, "create_atomic_rmw")
    def _(update, self, op, pointers, value, mask, *rest):
        check(self, "atomic", pointers, mask)
        return update(self, op, pointers, value, mask, *rest)

    InterpreterBuilder.create_barrier = lambda self: launch.barrier()


def _speed_up():
    """Skips work that has no effect on results: it is most of the interpreter's time."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched = set()

    @_wrap(GridExecutor, "__call__")
    def _(run, self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    @_wrap(interpreter, "_patch_lang")
    def _(patch, function):  # once per launch and module, not once per call
        module = function.__globals__["__name__"]
        if module not in patched:
            patched.add(module)
            return patch(function)
