"""What a command may write to."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from bayesian_transformer._data.errors import DataError

REPORT = "report.json"
_OF_A_MODEL = {
    REPORT,
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    ".DS_Store",
}


def check_file(path: Path, inputs: Iterable[str | Path], overwrite: bool) -> None:
    _check_place(path, inputs)
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is not a file; expected the name of one")
    if path.exists() and not overwrite:
        raise DataError(f"{path} exists; pass --overwrite to replace it")


def check_folder(path: Path, inputs: Iterable[str | Path], overwrite: bool) -> None:
    """Even with `overwrite`, only what `train` wrote is replaced."""
    _check_place(path, inputs)
    if not path.exists():
        return
    if not path.is_dir():
        raise DataError(f"{path} is a file; expected the name of a folder")
    names = {entry.name for entry in path.iterdir()}
    if names and (others := sorted(names - _OF_A_MODEL if REPORT in names else names)):
        raise DataError(f"{path} holds {others[0]}, which train did not write; name another folder")
    if names and not overwrite:
        raise DataError(f"{path} holds a model; pass --overwrite to replace it")
    if path.samefile(Path.cwd()):
        raise DataError(f"{path} is the current folder, which cannot be replaced; name one in it")


def _check_place(path: Path, inputs: Iterable[str | Path]) -> None:
    """An input that is a folder stands for the files in it."""
    for given in (Path(x) for x in inputs if os.path.exists(x)) if path.exists() else ():
        for source in (given, *(given.iterdir() if given.is_dir() else ())):
            if source.exists() and source.samefile(path):
                raise DataError(f"{path} is an input of this command; name another output")
    parent = next(folder for folder in path.resolve().parents or [path] if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise DataError(f"cannot write {path}: {parent} is not a folder that you can write to")


class Unfinished:
    """The folder beside a model's that holds its run, until the model takes its place."""

    def __init__(self, output: Path) -> None:
        self._output = output.resolve()
        self.folder = self._output.with_name(f"{self._output.name}.unfinished")
        self.checkpoint, self.best = self.folder / "checkpoint.pt", self.folder / "best.pt"
        self.model = self.folder / "model"

    @contextlib.contextmanager
    def held(self, identity: str, overwrite: bool) -> Iterator[None]:
        """Keeps what a run of the same `identity` left. On an error, the folder stays."""
        mark, lock = self.folder / "identity", self.folder / "lock"
        if not mark.exists() and set(self.folder.glob("*")) - {lock}:
            raise DataError(f"{self.folder} is in the way; move it, or name another output")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with filelock.FileLock(lock, timeout=0):
                if not mark.exists() or mark.read_text("utf-8") != identity:
                    if self.checkpoint.exists() and not overwrite:
                        raise DataError(
                            f"{self.folder} holds a run with other data or options; repeat its "
                            "command to resume it, or pass --overwrite to start anew"
                        )
                    self.checkpoint.unlink(missing_ok=True)
                    self.best.unlink(missing_ok=True)
                    mark.write_text(identity, "utf-8")
                shutil.rmtree(self.model, ignore_errors=True)
                yield
                shutil.rmtree(self.folder, ignore_errors=True)
        except filelock.Timeout:
            raise DataError(f"another process is training into {self._output}") from None

    def publish(self) -> None:
        """A kill between the two steps leaves both models in this folder."""
        if self._output.exists():
            shutil.rmtree(self.folder / "replaced", ignore_errors=True)
            self._output.rename(self.folder / "replaced")
        self.model.rename(self._output)
