"""Plot the time of attention's forward pass against the length, n, and the number of passes, k."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import atomic_path, write_json
from bayes_kernels._tools import info
from bayes_kernels._tools.bench import attention, command
from bayes_kernels._tools.bench.case import Case, Settings
from benchmarks._output import OUTPUT

BASE = Settings(batch=1, n=1024)
LINES = {
    "passes_ms": "k PyTorch passes",
    "plain_ms": "One plain PyTorch call",
    "ours_ms": "permuted_attention, k passes",
}


def measure(settings: Settings, seconds: float) -> dict[str, Any]:
    """One point. As in `bench`, it is timed only after it has matched the reference."""
    assert settings.batch and settings.n
    case = attention.case(settings, attention.FORWARD, settings.batch, settings.n, local=False)
    baselines = {"plain_ms": "one plain call", "passes_ms": f"{settings.passes} PyTorch passes"}
    work = case.prepare()
    work.baselines = {key: work.baselines[name] for key, name in baselines.items()}
    result = command.run_case(Case(case.name, lambda: work), settings.device, seconds)
    ours, *others = result["timings"]
    point = {"n": settings.n, "k": settings.passes, "backend": result["backend"]}
    point |= {"ours_ms": ours["milliseconds"]} | {r["name"]: r["milliseconds"] for r in others}
    times = ", ".join(f"{label}: {point[key]:.2f} ms" for key, label in LINES.items())
    print(f"n={settings.n} k={settings.passes}  {times}", flush=True)
    return point


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = (("n", "Tokens, n", "k"), ("k", "Passes, k", "n"))
    for axes, (varied, label, fixed) in zip(figure.subplots(1, 2), panels, strict=True):
        points = report[f"against_{varied}"]
        xs = [point[varied] for point in points]
        for key, line in LINES.items():
            axes.loglog(xs, [point[key] for point in points], marker="o", label=line)
        axes.set(xlabel=label, ylabel="Milliseconds", title=f"{fixed} = {points[0][fixed]:,}")
        axes.set_xticks(xs, [f"{x:,}" for x in xs])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    machine, s = report["machine"], report["settings"]
    figure.suptitle(
        f"Forward with variance: fp32, B={s['batch']}, H={s['heads']}, d={s['head_size']}, "
        f"R={s['radius']}\n{machine['CPU']}, {machine['instruction set']}, "
        f"threads: {machine['threads']}, torch {machine['torch']}",
        fontsize="medium",
    )
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--lengths", type=int, nargs="+", default=[128, 256, 512, 1024, 2048], help="values of n")
    add("--passes", type=int, nargs="+", default=[1, 2, 5, 10, 20], help="values of k")
    add("--n", type=int, default=BASE.n, help="the length while k varies")
    add("--seconds", type=float, default=0.7, help="least time for each point")
    add("--out", type=Path, default=OUTPUT, help="folder for attention_scaling.json and .png")
    args = parser.parse_args(argv)
    longest = attention._LONGEST_QUADRATIC  # beyond it, `bench` leaves out the k passes
    if not all(1 <= n <= longest for n in (*args.lengths, args.n)):
        parser.error(f"--lengths is {args.lengths} and --n is {args.n}; expected 1 to {longest}")
    if min(args.passes) < 1:
        parser.error(f"--passes is {args.passes}; expected 1 or more")
    if not 0 <= args.seconds < float("inf"):
        parser.error(f"--seconds is {args.seconds}; expected a finite time of 0 or more")
    if args.out.exists() and not args.out.is_dir():
        parser.error(f"--out is {str(args.out)!r}; expected a folder")
    return args


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    base = dataclasses.replace(BASE, n=args.n)
    report = {
        "format_version": 1,
        "machine": info.machine(base.device),
        "settings": dataclasses.asdict(base) | {"dtype": "float32"},
        "against_n": [
            measure(dataclasses.replace(base, n=n), args.seconds) for n in sorted(args.lengths)
        ],
        "against_k": [
            measure(dataclasses.replace(base, passes=k), args.seconds) for k in sorted(args.passes)
        ],
    }
    write_json(args.out / "attention_scaling.json", report)
    plot(report, args.out / "attention_scaling.png")


if __name__ == "__main__":
    main()
