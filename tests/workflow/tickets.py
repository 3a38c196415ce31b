"""A toy file of tickets, whose words give each label away."""

import csv
import random

import pytest

for package in ("transformers", "duckdb", "sklearn", "pyarrow"):
    pytest.importorskip(package)

from bayesian_transformer._cli.main import main  # noqa: E402

TEAMS = {"Billing": "invoice refund", "=Tech": "crash login", "Café": "coffee 咖啡"}
TAGS = {"urgent": "asap", "polite": "please"}
FILLERS = [f"word{chr(97 + i)}" for i in range(26)]


def rows(count, seed=0):
    rng, found = random.Random(seed), []
    for number in range(count):
        team, size = rng.choice(list(TEAMS)), rng.randrange(3)
        tags = [tag for tag in TAGS if rng.random() < 0.4]
        words = [rng.choice(TEAMS[team].split()), ("tiny", "medium", "huge")[size]]
        words += [*(TAGS[tag] for tag in tags), *rng.sample(FILLERS, 3)]
        rng.shuffle(words)
        cost = round(2000 + 500 * size + rng.gauss(0, 30), 2)
        labels = {"label": team, "tags": ";".join(tags), "cost": cost}
        found.append({"id": f"{number:05}", "text": " ".join(words)} | labels)
    return found


def write(path, records):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def run(*arguments):
    assert main([str(x) for x in arguments]) == 0


def refused(capsys, *arguments):
    """The one line of a command that fails."""
    capsys.readouterr()
    try:
        status = main([str(x) for x in arguments])
    except SystemExit as exit:
        status = exit.code
    out, err = capsys.readouterr()
    (line,) = [x for x in err.splitlines() if x.startswith("bayesian-transformer")]
    assert status and not out and err.endswith(line + "\n") and "Traceback" not in err
    return line
