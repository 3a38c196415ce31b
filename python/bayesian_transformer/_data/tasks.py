"""What a model predicts from a text."""

from typing import Literal, NamedTuple

Kind = Literal["class", "labels", "number"]


class Task(NamedTuple):
    """One label column. `Task._asdict()` is an entry of a model's `config.tasks`."""

    name: str
    kind: Kind  # one class, any number of labels, or a number
    labels: list[str]  # the classes or the labels, as the user wrote them; empty for a number

    @property
    def columns(self) -> int:
        """Those that it takes in a table of targets."""
        return len(self.labels) if self.kind == "labels" else 1
