"""Compiles a library from csrc/ on first use, and caches it."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path
from types import ModuleType

import filelock
import torch

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").is_dir() else _PACKAGE.parent / "csrc"

_OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]  # Apple's compiler has none
_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", *_OPENMP]
_LOADING = threading.RLock()


class BuildError(RuntimeError):
    """A library is not cached and cannot be built. The message holds the cause and the cure."""


@dataclasses.dataclass(frozen=True)
class Library:
    """A Python module named BK_MODULE. Paths are relative to csrc/."""

    name: str
    units: tuple[str, ...]
    # Every folder that it reads, besides common/. The first is put on the include path.
    folders: tuple[str, ...]
    cuda_flags: tuple[str, ...] = ()
    # Not in the cache's key, so that a cached build loads where there is no toolkit.
    toolkit: Path | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def simd(cls, op: str, *borrowed: str) -> "Library":
        """csrc/<op>/cpu/, with its kernels compiled once for each instruction set.

        They may include headers of the `borrowed` ops.
        """
        isas = ("avx512", "avx2", "neon", "baseline")
        units = (f"{op}/cpu/bindings.cpp", *(f"isa/{isa}.cpp" for isa in isas))
        return cls(op, units, (*(f"{name}/cpu" for name in (op, *borrowed)), "isa"))

    @property
    def module_name(self) -> str:
        return f"bayes_kernels_{self.name}"


def cache_folder() -> Path:
    if chosen := os.environ.get("BAYES_KERNELS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bayes_kernels"


def cached_path(library: Library) -> Path:
    """Where the library is cached, under a hash of all that goes into it."""
    abi = sysconfig.get_config_var("SOABI"), platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr((library, _FLAGS, abi, torch.__version__)).encode())
    for folder in ("common", *library.folders):
        for source in sorted((SOURCES / folder).iterdir()):
            if source.suffix in (".h", ".cpp", ".cu", ".cuh"):
                digest.update(source.name.encode() + source.read_bytes())
    return cache_folder() / f"{library.name}-{digest.hexdigest()[:16]}.so"


def load(library: Library) -> ModuleType:
    """The library's module, built first if need be. A failure is remembered, not retried."""
    result = _load_once(library)
    if isinstance(result, str):
        raise BuildError(result)
    return result


def why_missing(library: Library) -> str | None:
    """Why the library does not load, or None if it does."""
    result = _load_once(library)
    return result if isinstance(result, str) else None


@functools.cache
def _load_once(library: Library) -> ModuleType | str:
    """Threads that come here together get one module."""
    with _LOADING:
        return _shared(library)


@functools.cache
def _shared(library: Library) -> ModuleType | str:
    if sys.platform == "win32":
        return "the C++ kernels need GCC or Clang and POSIX, which Windows lacks. WSL has them."
    path = cached_path(library)
    try:
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        if path.parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            return (
                f"anyone can write to the kernel cache {path.parent}. Run chmod o-w on it, or set "
                "BAYES_KERNELS_CACHE to a folder of your own."
            )
        with contextlib.suppress(ImportError):
            return _open(library, path)
        # The system releases this lock when its holder dies, unlike cpp_extension's own.
        with filelock.FileLock(path.with_suffix(".lock")):
            with contextlib.suppress(ImportError):  # built while we waited
                return _open(library, path)
            _compile(library, path)
        return _open(library, path)
    except (BuildError, ImportError) as error:
        return str(error)
    except OSError as error:
        return (
            f"the kernel cache {path.parent} cannot be written ({error.strerror}). "
            "Set BAYES_KERNELS_CACHE to a writable folder."
        )


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_sound(path: Path) -> bool:
    """Loading a damaged library kills the process, and another user's runs their code."""
    try:
        status = path.stat()
        ours = status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022
        return ours and path.with_suffix(".sha256").read_bytes() == _digest(path)
    except OSError:
        return False


def _open(library: Library, path: Path) -> ModuleType:
    if not _is_sound(path):
        raise ImportError(
            f"{path} is damaged, or others can write to it. Set BAYES_KERNELS_CACHE to a folder on "
            "a file system that keeps permissions."
        )
    spec = importlib.util.spec_from_file_location(library.module_name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(library: Library, path: Path) -> None:
    """Builds in a fresh folder and renames, so that a killed build leaves nothing half-made."""
    compiler = os.environ.get("CXX", "c++")
    if not any(shutil.which(word) for word in shlex.split(compiler)[:1]):
        raise BuildError(
            f"the C++ compiler {compiler!r} was not found. Install g++ or clang++, or set CXX, "
            "then run `python -m bayes_kernels build`."
        )
    for abandoned in path.parent.glob(f"{path.stem}.build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{path.stem}.build-", dir=path.parent) as folder:
        print(
            f"bayes_kernels: compiling the {library.name} kernels into {path.parent} "
            "(once; about a minute at most)",
            file=sys.stderr,
            flush=True,
        )
        define = f"-DBK_MODULE={library.module_name}"
        arguments = {
            "name": library.module_name,
            "sources": [str(SOURCES / unit) for unit in library.units],
            "extra_cflags": [*_FLAGS, define],
            "extra_cuda_cflags": [*library.cuda_flags, define],
            "extra_ldflags": _OPENMP,
            "extra_include_paths": [str(SOURCES / library.folders[0]), *_include_paths()],
            "build_directory": folder,
        }
        child = subprocess.run(
            [sys.executable, "-m", "bayes_kernels._runtime.compiler", json.dumps(arguments)],
            cwd=folder,
            env=_environment(library.toolkit),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if child.returncode:
            raise BuildError(
                f"compiling the {library.name} kernels failed. They need g++ 10 or clang++ 14 or "
                "later, OpenMP, ninja and Python's headers; `python -m bayes_kernels build` tries "
                f"again. The build said:\n{child.stdout[-4000:]}"
            )
        built, digest = Path(folder, f"{library.module_name}.so"), Path(folder, "digest")
        built.chmod(0o755)
        digest.write_bytes(_digest(built))
        digest.replace(path.with_suffix(".sha256"))
        built.replace(path)


def _include_paths() -> list[str]:
    try:
        import pybind11
    except ImportError:  # a bare checkout: torch ships a copy
        return [str(SOURCES)]
    return [str(SOURCES), pybind11.get_include()]


def _environment(toolkit: Path | None) -> dict[str, str]:
    """The child imports what we do, and finds ninja in an environment that is not activated."""
    tools = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    with contextlib.suppress(ImportError):
        import ninja

        tools.append(ninja.BIN_DIR)
    lists = {"PATH": tools, "PYTHONPATH": [*map(os.path.abspath, sys.path), str(_PACKAGE.parent)]}
    if toolkit:  # The child loads what it built, which needs the toolkit's runtime.
        runtimes = map(str, toolkit.glob("lib*"))
        lists["LD_LIBRARY_PATH"] = [os.environ.get("LD_LIBRARY_PATH", ""), *runtimes]
    joined = {name: os.pathsep.join(filter(None, parts)) for name, parts in lists.items()}
    return os.environ | joined | ({"CUDA_HOME": str(toolkit)} if toolkit else {})
