"""Which column holds the texts, and which the labels."""

import dataclasses
import re
import unicodedata

from bayesian_transformer._data.errors import DataError

# The first name of each kind wins over the others.
_NAMES = {
    "text": "text texts review reviews review_text review_body sentence content body comment "
    "comment_text tweet document message",
    "label": "label labels sentiment class category target polarity topic intent y",
}
_ROW_NUMBERS = re.compile(r"|#|id|idx|index|.*_id|unnamed:_\d+|__index_level_\d+__")


@dataclasses.dataclass(frozen=True)
class Request:
    """How to read a source. Outside text is not `labelled`, and has no options of its own."""

    option: str = "--data"
    labelled: bool = True
    text_column: str | None = None
    label_column: str | None = None
    encoding: str = "utf-8"


def fold(name: str) -> str:
    """Equal for spellings that differ in case, padding or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def named(header: list[str], request: Request) -> dict[str, list[int]]:
    """The columns whose names say "text", and those whose names say "label"."""
    keys, found = list(map(_key, header)), {}
    for kind, given in (("text", request.text_column), ("label", request.label_column)):
        if given is not None:
            exact = [i for i, name in enumerate(header) if name == given]
            found[kind] = exact or [i for i, key in enumerate(keys) if key == _key(given)]
            continue
        taken = {_key(x) for x in (request.text_column, request.label_column) if x is not None}
        known = [i for i, key in enumerate(keys) if key in set(_NAMES[kind].split()) - taken]
        found[kind] = [i for i in known if keys[i] == kind] or known
    return found


def choose(header: list[str], request: Request, origin: str) -> tuple[int, int | None]:
    """By name; or, beside a named column, the only other one that is not a row number."""
    found = named(header, request)
    used = found["text"] + found["label"]
    others = [i for i, x in enumerate(header) if not _ROW_NUMBERS.fullmatch(_key(x))]
    others = [i for i in others if i not in used] if used else []

    def only(kind: str, given: str | None) -> int:
        columns = found[kind] or (others if given is None else [])
        if len(columns) == 1:
            return columns[0]
        names = [header[i] for i in found[kind]]
        if len(set(names)) < len(names):
            raise DataError(f"{origin} has several columns named {names[0]!r}; rename all but one")
        shown = [name if len(name) <= 40 else f"{name[:37]}..." for name in header]
        cause = f"none is clearly the {kind}" if given is None else f"none is {given!r}"
        cure = f"with --{kind}-column" if request.labelled else f"{kind!r} for {request.option}"
        raise DataError(
            f"{origin} has the columns {shown}, and {cause}. Name the column of {kind}s {cure}"
            + ("" if used else ", and add a header row if there is none")
        )

    text = only("text", request.text_column)
    label = only("label", request.label_column) if request.labelled else None
    if text == label:
        raise DataError(f"--text-column and --label-column both name {header[text]!r} in {origin}")
    return text, label


def _key(name: str) -> str:
    return re.sub(r"[ -]", "_", fold(name))
