"""The JSON report, which is a stored format. docs/benchmarks.md lists its keys."""

import collections
import datetime
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bayes_kernels._tools import info

FORMAT_VERSION = 2
Report = dict[str, Any]
Result = dict[str, Any]  # one of a report's cases
Timing = dict[str, Any]  # one of a case's contenders, of which ours is the first
TIME, RATIO = "milliseconds", "our_time_ratio"


def new(machine: dict[str, object], settings: dict[str, object], rates: dict[str, float]) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "package_version": info.package_version(),
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "machine": machine,
        "settings": settings,
        "limits_per_second": rates,
        "cases": [],
    }


def spread(timing: Timing, figure: str) -> float | None:
    return timing[f"{figure}_spread"]


def labels(results: Sequence[Result], others: Sequence[Result] = ()) -> list[str]:
    """Each name, with the sizes that tell it from its namesakes in either run."""
    varied: dict[str, set[str]] = collections.defaultdict(set)
    for run in (results, others):
        firsts: dict[str, dict[str, int]] = {}
        for result in run:
            first = firsts.setdefault(result["name"], result["sizes"])
            varied[result["name"]] |= {size for size, _ in first.items() ^ result["sizes"].items()}

    def label(name: str, sizes: dict[str, int]) -> str:
        return name + "".join(f", {x}={sizes[x]}" for x in sorted(varied[name]) if x in sizes)

    return [label(result["name"], result["sizes"]) for result in results]


def read(file: str) -> Report:
    """A report of any version, as one of the present version."""
    try:
        report = json.loads(Path(file).read_bytes())  # in any encoding that a shell writes
        version = _field(report, "format_version", int)
        if version == 1:
            _from_version_1(report)
        if 1 <= version <= FORMAT_VERSION:
            _check(report)
            return report
        fault = f"has format_version {version}, and this release reads 1 to {FORMAT_VERSION}"
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    except _Malformed as error:
        fault = str(error)
    except (ValueError, RecursionError):
        fault = "is not JSON"
    raise ValueError(f"--compare is {file!r}, which {fault}; expected a report of `bench --json`")


def _from_version_1(report: Report) -> None:
    """It had no package version, date or spreads, and the same settings for every case."""
    report |= {"format_version": 2, "package_version": None, "date": None}
    settings = _field(report, "settings", dict)
    sizes = {name: size for name, size in settings.items() if isinstance(size, int)}
    settings["d_ff"] = None
    for result in _field(report, "cases", list):
        # At any other n the lengths were capped, not scaled: other work, so another name.
        name = _field(result, "name", str)
        result["name"] = re.sub(r"(?=IMDB lengths, B=\d+ n<=(?!512$))", "capped ", name)
        result["sizes"] = dict(sizes)
        for timing in _timings(result):
            timing |= {f"{figure}_spread": None for figure in (TIME, RATIO)}


class _Malformed(ValueError):
    pass


def _field(parent: object, key: str, *kinds: type) -> Any:
    if not (isinstance(parent, dict) and key in parent and type(parent[key]) in kinds):
        raise _Malformed(f"has no valid {key!r}")
    return parent[key]


def _timings(result: Result) -> list[Timing]:
    """There are none if the case failed."""
    if "parity_failure" in result or "error" in result:
        return []
    timings = _field(result, "timings", list)
    if not timings or not all(isinstance(timing, dict) for timing in timings):
        raise _Malformed("has no valid 'timings'")
    return timings


def _check(report: Report) -> None:
    """All that a comparison reads, so that it cannot fail after the run."""
    for key in ("machine", "settings"):
        _field(report, key, dict)
    for key in ("package_version", "date"):
        _field(report, key, str, type(None))
    for result in _field(report, "cases", list):
        _field(result, "name", str)
        for size in _field(result, "sizes", dict):
            _field(result["sizes"], size, int)
        if "timings" in result and not _timings(result):
            raise _Malformed("has timings for a case that failed")
        for timing in _timings(result):
            _field(result, "backend", str)
            _field(timing, "name", str)
            for figure in (TIME, RATIO):
                value = _field(timing, figure, float, int)
                width = _field(timing, f"{figure}_spread", float, int, type(None)) or 0
                if not (0 < value < math.inf and 0 <= width < math.inf):
                    raise _Malformed(f"has {figure!r} of {value} with a spread of {width}")
