"""The loader, on a library of a few lines that builds in a second."""

import multiprocessing
import os
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from bayes_kernels import permuted_attention
from bayes_kernels._runtime import backends, build, native, triton
from bayes_kernels._tools.bench.measure import thread_count
from tests import processes
from tests.backends import Target
from tests.kernels.attention.cases import Case

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", "ANSWER"};
extern "C" __attribute__((visibility("default"))) PyObject* PyInit_bayes_kernels_tiny() {
  return PyModule_Create(&definition);
}
"""
TINY = build.Library("tiny", ("tiny/unit.cpp",), ("tiny",))
LOAD = f"""
import pathlib, sys
from bayes_kernels._runtime import build
build.SOURCES = pathlib.Path(sys.argv[1])
print("loaded", build.load(build.{TINY!r}).__doc__)
"""
ATTEND = """
import torch, warnings
from bayes_kernels import permuted_attention
warnings.simplefilter("always")
x = torch.ones(1, 1, 2, 4)
args = x, x, x, torch.arange(2)[None], torch.zeros(1, 3)
print([permuted_attention(*args).sum().item() for _ in range(2)])
try:
    permuted_attention(*args, backend="cpu")
except RuntimeError:
    print("refused by name")
"""
FROM_THREADS = """
import concurrent.futures, sys, torch
from bayes_kernels import permuted_attention
sys.setswitchinterval(1e-6)
x = torch.ones(1, 1, 2, 4)
def attend(_):
    return permuted_attention(x, x, x, torch.arange(2)[None], torch.zeros(1, 3), backend="cpu")
pool = concurrent.futures.ThreadPoolExecutor(8)
print([*{out.sum().item() for out in pool.map(attend, range(8))}])
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "source folder"
    (folder / "common").mkdir(parents=True)
    (folder / "tiny").mkdir()
    (folder / "tiny/unit.cpp").write_text(SOURCE)
    monkeypatch.setattr(build, "SOURCES", folder)
    monkeypatch.setenv("BAYES_KERNELS_CACHE", str(tmp_path / "cache folder"))
    return folder


def load_afresh():
    return build._shared.__wrapped__(TINY)


@pytest.mark.slow
def test_after_a_killed_build_one_of_four_processes_builds(sources, tmp_path):
    started, compiler = tmp_path / "started", tmp_path / "stuck-c++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *unit.cpp*) echo $$ > {started}; exec sleep 600;; esac\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    victim = processes.start("-c", LOAD, sources, CXX=compiler)
    while victim.poll() is None and not (started.exists() and started.read_text()):
        time.sleep(0.05)
    victim.kill()
    victim.wait()
    os.kill(int(started.read_text()), signal.SIGKILL)

    outputs = [
        processes.finish(p) for p in [processes.start("-c", LOAD, sources) for _ in range(4)]
    ]
    assert all("loaded ANSWER" in output for output in outputs)
    assert sum("compiling" in output for output in outputs) == 1
    assert not list(build.cache_folder().glob("*.build-*"))


@pytest.mark.slow
def test_builds_without_ninja_on_the_path_and_with_spaces_in_torchs(sources, tmp_path, monkeypatch):
    pytest.importorskip("ninja")
    spaced = tmp_path / "site packages"
    spaced.mkdir()
    (spaced / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.syspath_prepend(spaced)  # from which the child then imports torch
    (tools := tmp_path / "bin").mkdir()
    for tool in ("c++", "as", "ld", "which"):
        (tools / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tools))
    before = dict(os.environ)
    assert load_afresh().__doc__ == "ANSWER"
    assert os.environ == before


def test_the_cache_follows_the_source_and_torch_and_needs_no_compiler(sources, monkeypatch):
    build.cache_folder().mkdir()
    build.cached_path(TINY).write_bytes(b"damaged")
    assert load_afresh().__doc__ == "ANSWER"
    (sources / "tiny/unit.cpp").write_text(SOURCE.replace("ANSWER", "CHANGED"))
    assert load_afresh().__doc__ == "CHANGED"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert load_afresh().__doc__ == "CHANGED"
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert "'no-such-compiler' was not found" in load_afresh()


def test_a_library_that_is_cut_or_open_to_all_is_not_loaded(sources, monkeypatch):
    build.cache_folder().mkdir()
    build._compile(TINY, path := build.cached_path(TINY))
    monkeypatch.setenv("CXX", "no-such-compiler")
    whole, rebuilding = path.read_bytes(), "'no-such-compiler' was not found"
    path.write_bytes(whole[: len(whole) // 3])
    assert rebuilding in load_afresh()
    path.write_bytes(whole)
    path.chmod(0o777)
    assert rebuilding in load_afresh()
    path.chmod(0o755)
    path.parent.chmod(0o777)
    assert "anyone can write to the kernel cache" in load_afresh()
    path.parent.chmod(0o755)
    assert load_afresh().__doc__ == "ANSWER"


def test_first_calls_from_several_threads_agree():
    assert "[8.0]" in processes.run("-c", FROM_THREADS)


def test_windows_gets_one_warning_and_the_reference(tmp_path):
    pretend = (
        "import os, sys, filelock, bayes_kernels; sys.platform = 'win32'; del os.geteuid, os.fork"
    )
    output = processes.run("-c", pretend + ATTEND, BAYES_KERNELS_CACHE=tmp_path / "cache")
    assert output.count("WSL has them") == 1 and "[8.0, 8.0]" in output
    assert "refused by name" in output and not (tmp_path / "cache").exists()


def test_triton_is_not_chosen_without_a_c_compiler(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    for name in ("_why_no_triton", "_why_no_gpu"):
        monkeypatch.setattr(triton, name, lambda: None)
    monkeypatch.setattr(triton, "_why_no_compiler", triton._why_no_compiler.__wrapped__)
    with pytest.warns(RuntimeWarning, match="Triton needs a C compiler"):
        assert backends.resolve("permuted_attention", None, "cuda", torch.float32) == "reference"


@pytest.mark.slow
def test_a_compile_error_is_quoted(sources):
    (sources / "tiny/unit.cpp").write_text("#error planted")
    assert re.search(r"unit\.cpp:1.*planted", load_afresh())


@pytest.mark.parametrize(
    ("variable", "value", "cure"),
    [
        ("CXX", "no-such-compiler", "Install g++"),
        ("BAYES_KERNELS_CACHE", Path(__file__) / "under a file", "Set BAYES_KERNELS_CACHE"),
    ],
    ids=["no compiler", "cache not writable"],
)
def test_one_warning_then_the_reference(tmp_path, variable, value, cure):
    environment = {"BAYES_KERNELS_CACHE": tmp_path, variable: value}
    output = processes.run("-c", ATTEND, **environment)
    assert output.count(cure) == 1
    assert "[8.0, 8.0]" in output
    assert "refused by name" in output


class Attending(torch.utils.data.Dataset):
    def __init__(self, case):
        self.args = case.query, case.key, case.value, case.positions, case.bias

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return permuted_attention(*self.args, backend="cpu")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_a_forked_worker_does_not_hang():
    data = Attending(Case())
    with thread_count(2):
        expected = data[0]
        loader = torch.utils.data.DataLoader(
            data,
            batch_size=None,
            num_workers=1,
            timeout=300,
            multiprocessing_context="fork",
            worker_init_fn=lambda _: torch.set_num_threads(2),
        )
        assert torch.equal(next(iter(loader)), expected)


def test_a_new_thread_honours_the_thread_count():
    case, seen = Case(), []
    with thread_count(3):
        thread = threading.Thread(
            target=lambda: seen.extend([native.threads(), case.run(Target("cpu"))])
        )
        thread.start()
        thread.join()
    assert seen[0] == 3
    torch.testing.assert_close(seen[1], case.run(Target("cpu")), atol=0, rtol=0)
