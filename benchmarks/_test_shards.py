"""A pytest plugin for gpu_report.py: runs one share of the tests, and logs each result at once."""

import json
import os
import random
from pathlib import Path

import pytest


def _log(**fields: object) -> None:
    with Path(os.environ["SHARD_LOG"]).open("a", encoding="utf-8") as log:
        log.write(json.dumps(fields) + "\n")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    index, count = map(int, os.environ["SHARD"].split("/"))
    random.Random(0).shuffle(items)  # so that a run that is cut short has sampled every op
    items[:] = items[index::count]
    _log(collected=len(items))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        message = report.longreprtext[-1500:] if report.failed else ""
        _log(test=report.nodeid, outcome=report.outcome, message=message)
