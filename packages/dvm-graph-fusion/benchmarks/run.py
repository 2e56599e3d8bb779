"""Runs eager, aot_eager, Inductor and dvm side by side, and writes a table, JSON and a plot."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import models
import overheads
import single_kernels
import torch
from harness import hardware, table

SUITES: dict[str, tuple[Any, Any]] = {
    "kernels": (single_kernels.run, single_kernels.KERNELS),
    "models": (models.run, models.CASES),
    "overheads": (overheads.run, ["overheads"]),
}
RATIOS = ("speed vs Inductor", "interpreter vs Inductor", "times sooner", "memory vs Inductor")


def report(results: dict[str, Any]) -> str:
    sections = [f"Measured on {results['hardware']}."]
    for suite in filter(results.get, SUITES):
        rows = results[suite]
        sections += [f"## {suite.capitalize()}", table(rows)]
        for ratio in filter(rows[0].__contains__, RATIOS):
            values = [row[ratio] for row in rows]
            mean, name = statistics.geometric_mean(values), ratio[0].upper() + ratio[1:]
            spread = f"from {min(values):.2f} to {max(values):.2f}"
            sections.append(f"{name}: geometric mean {mean:.2f}, {spread}.")
    return "\n\n".join(sections) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = results["models"]
    figure = Figure(figsize=(10, 1.5 + 0.35 * len(rows)), layout="constrained")
    first, step = figure.subplots(1, 2, sharey=True)
    for shift, backend, colour in ((-0.2, "inductor", "#9aa0a6"), (0.2, "dvm", "#1a73e8")):
        places = [number + shift for number in range(len(rows))]
        style = {"height": 0.4, "color": colour, "label": backend}
        first.barh(places, [row[f"{backend} first s"] for row in rows], **style)
        step.barh(places, [row["eager ms"] / row[f"{backend} ms"] for row in rows], **style)
    first.set_yticks(range(len(rows)), [row["model"] for row in rows])
    first.invert_yaxis()
    first.set_xlabel("First call with empty caches, seconds (less is better)")
    step.set_xlabel("Step speed over eager's (more is better)")
    step.axvline(1, color="black", linewidth=0.8)
    figure.legend(*first.get_legend_handles_labels(), loc="outside right upper")
    figure.suptitle(results["hardware"])
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--only", nargs="+", default=[""], help="cases whose names contain one of these"
    )
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile at the same time")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")

    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"hardware": hardware(device), "jobs": options.jobs}
    for suite in options.suites:
        run, cases = SUITES[suite]
        chosen = [case for case in cases if any(part in case for part in options.only)]
        with tempfile.TemporaryDirectory() as cache:
            for row in run(device, chosen, options.jobs, Path(cache)) if chosen else ():
                print(table([row]).splitlines()[-1], file=sys.stderr, flush=True)
                results.setdefault(suite, []).append(row)
                (options.out / f"{device}.json").write_text(json.dumps(results, indent=1) + "\n")
    (options.out / f"{device}.md").write_text(report(results))
    print(report(results))
    if "models" in results:
        plot(results, options.out / f"{device}.png")


if __name__ == "__main__":
    main()
