"""The throughput of `serve` with many clients, against that with one."""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayes_kernels._tools.info import machine
from bayesian_transformer._workflow.serving.address import TOKEN_VARIABLE
from benchmarks._output import OUTPUT

HOST = "127.0.0.1"
WORDS = "the film plot cast was is not very quite good bad dull moving and but I loved hated it"
TOLERANCE = 1e-4  # A batch's shape changes the rounding.


def short_texts(count: int) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS.split(), k=rng.randint(8, 16))) for _ in range(count)]


@contextlib.contextmanager
def running_server(model: Path) -> Iterator[int]:
    """Gives its port once it listens. A request then waits for the model to load."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "bayesian_transformer", "serve", str(model), f"--port={port}"]
    environment = {name: x for name, x in os.environ.items() if name != TOKEN_VARIABLE}
    with subprocess.Popen(command, env=environment) as process:
        try:
            while not listens(port):
                if process.poll() is not None:
                    sys.exit(f"the server ended with status {process.returncode}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def request(text: str) -> bytes:
    body = json.dumps({"inputs": [text]})
    headers = f"Host: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


async def measure(port: int, texts: list[str], clients: int) -> tuple[float, list[Any]]:
    """Requests a second, and the answers. An HTTP library would cost as much as the server."""
    pending, bodies = enumerate([request(text) for text in texts]), [b""] * len(texts)

    async def client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for row, message in pending:
            writer.write(message)
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", head)
            if length is None or not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"the server answered {head.splitlines()[0].decode()}")
            bodies[row] = await reader.readexactly(int(length[1]))
        writer.close()

    connections = [await asyncio.open_connection(HOST, port) for _ in range(clients)]
    start = time.perf_counter()
    await asyncio.gather(*(client(*connection) for connection in connections))
    return len(texts) / (time.perf_counter() - start), [json.loads(body)[0] for body in bodies]


def difference(a: Any, b: Any) -> float:
    """The largest between two answers' numbers; infinite if anything else differs."""
    if isinstance(a, dict) and a.keys() == b.keys():
        return max(difference(a[key], b[key]) for key in a)
    if isinstance(a, float) and isinstance(b, float):
        return abs(a - b) / max(1, abs(a))
    return 0 if a == b else math.inf


def compare(port: int, texts: list[str], clients: int, rounds: int) -> dict[str, Any]:
    expected = asyncio.run(measure(port, texts, 1))[1]  # which also warms the server up
    rates: dict[int, list[float]] = {1: [], clients: []}
    largest = 0.0
    for turn in range(rounds):
        for count in sorted(rates, reverse=turn % 2 == 1):
            rate, answers = asyncio.run(measure(port, texts, count))
            rates[count].append(rate)
            largest = max(largest, *map(difference, expected, answers))
    if largest > TOLERANCE:
        sys.exit(f"the answers differ by {largest}; expected at most {TOLERANCE}")
    ratios = [many / one for one, many in zip(rates[1], rates[clients], strict=True)]
    return {
        "requests_a_second": {str(n): round(statistics.median(x), 1) for n, x in rates.items()},
        "ratio": round(statistics.median(ratios), 2),
        "ratio_by_round": [round(ratio, 2) for ratio in ratios],
        "largest_difference": largest,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder that `train` wrote")
    add("--clients", type=int, default=32)
    add("--requests", type=int, default=640, help="in each measurement, of one short text each")
    add("--rounds", type=int, default=5)
    add("--output", type=Path, default=OUTPUT)
    args = parser.parse_args(argv)
    for flag, least in (("clients", 2), ("requests", 1), ("rounds", 1)):
        if getattr(args, flag) < least:
            parser.error(f"--{flag} is {getattr(args, flag)}; expected {least} or more")
    with running_server(args.model) as port:
        report = compare(port, short_texts(args.requests), args.clients, args.rounds)
    header = {"format_version": 1, "machine": machine("cpu"), "requests": args.requests}
    write_json(args.output / "serve_throughput.json", header | report)
    print(json.dumps(report, indent=1))
    print(f"{args.clients} clients get {report['ratio']} times the throughput of one.")


if __name__ == "__main__":
    main()
