"""A report as plain text or as one HTML file. In both, users' text stays text."""

import base64
import html
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

_NAMES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "rmse": "RMSE",
    "mae": "Mean absolute error",
    "nll": "Negative log-likelihood",
    "ece": "Calibration error (ECE)",
    "interval_coverage": "Share inside the interval",
    "interval_width": "Mean width of the interval",
    "answered": "Share that needs no review",
    "error_when_answered": "Error among those",
    "rows": "Rows",
}
_STYLE = (
    "body{font-family:sans-serif;max-width:60em;margin:2em auto}table{border-collapse:collapse}"
    "td,th{border:1px solid #ccc;padding:.2em .6em;text-align:left}img{max-width:100%}"
)


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    header: Sequence[Any]
    rows: Sequence[Sequence[Any]]


Block = str | Heading | Table | bytes  # a paragraph, or a PNG


def figures(columns: dict[str, dict[str, Any]]) -> Table:
    """A row for each figure of the first column."""
    keys = next(iter(columns.values()))
    rows = [[_NAMES[key], *(x.get(key, "") for x in columns.values())] for key in keys]
    return Table(["", *columns], rows)


def printable(value: Any) -> str:
    """On one line, and with nothing that a terminal would obey."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 1000 else f"{value:.4g}"
    text = ", ".join(value) or "(none)" if isinstance(value, list) else str(value)
    hidden = ("Cc", "Cf", "Cs")
    words = " ".join(text.split())
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) in hidden else x for x in words)


def as_text(blocks: list[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"== {printable(block.text)} ==")
        elif isinstance(block, Table):
            rows = [list(map(printable, row)) for row in (block.header, *block.rows)]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            parts.append("\n".join(f"  {line}" for line in lines))
        elif isinstance(block, str):
            parts.append(printable(block))
    return "\n\n".join(parts)


def as_html(title: str, blocks: list[Block]) -> str:
    def tag(name: str, value: Any) -> str:
        return f"<{name}>{html.escape(printable(value))}</{name}>"

    parts = [f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>']
    parts += [tag("title", title), tag("h1", title)]
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(tag("h2", block.text))
        elif isinstance(block, Table):
            rows = [("th", block.header), *(("td", row) for row in block.rows)]
            lines = ("".join(tag(name, cell) for cell in row) for name, row in rows)
            parts.append(f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")
        elif isinstance(block, bytes):
            encoded = base64.b64encode(block).decode()
            parts.append(f'<img alt="Plots of the tables" src="data:image/png;base64,{encoded}">')
        else:
            parts.append(tag("p", block))
    return "\n".join(parts) + "\n"
