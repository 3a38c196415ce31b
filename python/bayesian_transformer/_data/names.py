"""What the name of a column says about it."""

import re
import unicodedata

# For each role, the names from the surest to the least sure.
_NAMES = {
    "text": (
        "text",
        "texts review reviews sentence content body comment comments tweet document message "
        "description complaint feedback question utterance "
        "[a-z]+_(text|body|description)",
    ),
    "label": (
        "label",
        "labels sentiment class category target polarity topic intent y",
        "categories tags topics [a-z]+_(label|category)",
    ),
}
_ID = re.compile(r"|#|id|idx|index|no\.?|.*_(id|no\.?)|unnamed:_\d+|__index_level_\d+__")


def fold(name: str) -> str:
    """Equal for spellings that differ in case, padding or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def key(name: str) -> str:
    """Equal for `Review Text`, `review_text` and `ReviewText`, and for a repeated name."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r" \(\d+\)$", "", name))
    return re.sub(r"[ -]", "_", fold(name))


def likely(role: str, header: list[str]) -> list[str]:
    """The columns with the surest names for "text" or "label"."""
    for names in _NAMES[role]:
        if found := [x for x in header if re.fullmatch(names.replace(" ", "|"), key(x))]:
            return found
    return []


def is_id(name: str) -> bool:
    return _ID.fullmatch(key(name)) is not None


def shown(names: list[str], most: int = 12) -> str:
    """A list for a message."""
    cut = [name if len(name) <= 40 else f"{name[:37]}..." for name in names[:most]]
    return f"{cut}" + (f" and {len(names) - most} more" if len(names) > most else "")
