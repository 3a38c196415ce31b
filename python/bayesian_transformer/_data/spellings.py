"""When two labels, as people write them, are one; and which cells are numbers or lists."""

import ast
import json
import math
import re
import unicodedata
from typing import Any

from bayesian_transformer._data.names import fold

NOT_APPLICABLE = frozenset({"na", "n/a", "null", "none", "?", "-"})  # unless they are a class
_MISSING = re.compile(r"|nan|<na>|#n/a|#name\?|#(div/0|value|ref|num|null)!")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
_WHOLE = re.compile(r"(?:\+|(-))?([0-9]+)([.,]00?)?")
# 1,234 is left out: its comma may be the decimal mark or not.
_DECIMAL_COMMA = re.compile(r"[+-]?([0-9]+,([0-9]{1,2}|[0-9]{4,})|0,[0-9]+)")
# Marks between thousands that cannot be decimal marks: 1,200.5, 1.200,5, 1 200 and 1,200,000.
_GROUPED = re.compile(r"[+-]?[0-9]{1,3}([,. '])[0-9]{3}((\1[0-9]{3})*)((?!\1)[.,][0-9]+)?")
_UNIT = re.compile(r"[a-z][A-Z][a-zA-Z]?")


def written(cell: Any) -> str:
    """A cell as a CSV file has it. pandas turns a column of whole numbers with a gap to floats."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else str(cell).strip()


def label_key(label: str) -> str | None:
    """Equal for the spellings of one label, and None for no label.

    1, +1 and 1.0 are one, as are neg and NEG. 3.1 and 3.10, 7 and 007, mW and MW are two.
    """
    folded = fold(label).replace("\N{MINUS SIGN}", "-")
    if whole := _WHOLE.fullmatch(folded):
        return (whole[1] or "") + whole[2]
    if _UNIT.fullmatch(unit := unicodedata.normalize("NFKC", label).strip()):
        return unit
    return None if _MISSING.fullmatch(folded) else folded


def number(key: str) -> float | None:
    grouped = _GROUPED.fullmatch(key)
    if grouped and (grouped[1] in " '" or grouped[2] or grouped[4]):
        key = key.replace(grouped[1], "").replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(key):
        key = key.replace(",", ".")
    return float(key) if _NUMBER.fullmatch(key) and math.isfinite(float(key)) else None


def as_list(cell: str) -> list[Any] | None:
    """The list in a cell, as JSON or pandas writes it."""
    if cell.startswith("[") and cell.endswith("]"):
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        for parse in (json.loads, lambda x: ast.literal_eval(re.sub(r"'\s+'", "', '", x))):
            try:
                return list(parse(cell))
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return None
