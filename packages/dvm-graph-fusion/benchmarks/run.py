"""Runs dvm and fuse beside eager and the stock compilers, and writes a table, JSON and a plot."""

import argparse
import functools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import allocator
import decoding
import everyday
import fuse_generate
import fuse_shapes
import kernel_cases
import model_suites
import overheads
import single_kernels
import torch
from harness import FAILURES, Row, attempt, table
from timing import hardware

SUITES: dict[str, tuple[Any, Any]] = {
    "kernels": (single_kernels.run, kernel_cases.KERNELS),
    "models": (model_suites.run, model_suites.CASES),
    "overheads": (overheads.run, ["overheads"]),
    "fuse": (model_suites.run, model_suites.CASES),
    "generate": (fuse_generate.run, fuse_generate.CASES),
    "decoding": (decoding.run, decoding.CASES),
    "everyday": (everyday.run, everyday.CASES),
    "shapes": (fuse_shapes.run, fuse_shapes.CASES),
}
WAITS = ("sooner than Inductor", "sooner than regional")
RATIOS = (
    *WAITS,
    "speed vs best peer",
    "speed vs eager",
    "speed vs Inductor",
    "speed vs regional",
    "interpreter vs Inductor",
    "gain from huge pages",
    "stock allocator vs Inductor",
    "times sooner",
    "memory vs Inductor",
)


def means(rows: Sequence[Row], ratios: Sequence[str], label: str = "") -> Iterator[str]:
    for ratio in ratios:
        if values := [row[ratio] for row in rows if ratio in row]:
            mean, name = statistics.geometric_mean(values), ratio[0].upper() + ratio[1:]
            spread = f"from {min(values):.2f} to {max(values):.2f}"
            yield f"{name}{label}: geometric mean {mean:.2f}, {spread}."


def report(results: dict[str, Any]) -> str:
    sections = [f"Measured on {results['hardware']}."]
    for suite in filter(results.get, SUITES):
        rows = results[suite]
        sections += [f"## {suite.capitalize()}", table(rows)]
        if suite == "kernels":
            for size in single_kernels.SIZES:
                sections += means([row for row in rows if row["size"] == size], RATIOS, f", {size}")
            continue
        if suite not in model_suites.OURS:
            sections += means(rows, RATIOS)
            continue
        sections += means(rows, WAITS if suite == "fuse" else RATIOS)
        for task in ("inference", "training"):
            sections += means([row for row in rows if task in row["model"]], RATIOS, f", {task}")
        if results["jobs"] > 1 and results["peers"]:
            jobs = results["jobs"]
            sections.append(
                f"Up to {jobs} cases compiled at once, which lengthens the peers' waits."
            )
    if results.get("failures"):
        sections.append(f"Failed: {'; '.join(results['failures'])}.")
    return "\n\n".join(sections) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in results["models"] if "inductor ms" in row]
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
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=model_suites.PEERS,
        default=list(model_suites.PEERS),
        help="the compilers that run the models too; by default all",
    )
    parser.add_argument(
        "--no-peers", dest="peers", action="store_const", const=[], help="only ours and eager"
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=single_kernels.SIZES,
        default=single_kernels.SIZES,
        help="the kernels' sizes; by default all",
    )
    parser.add_argument(
        "--stock-allocator",
        action="store_true",
        help="on the CPU, leave malloc and huge pages as they are, where dvm has an advantage",
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    stock_allocator = options.stock_allocator or device == "cuda"
    shared = [suite for suite in model_suites.OURS if suite in options.suites]

    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"hardware": hardware(device), "jobs": options.jobs}
    results |= {"peers": options.peers, "stock allocator": stock_allocator, "failures": FAILURES}

    def save() -> None:
        (options.out / f"{device}.json").write_text(json.dumps(results, indent=1) + "\n")

    def rows_of(suite: str, cache: Path) -> Iterator[tuple[str, Row]]:
        run, cases = SUITES[suite]
        chosen = [case for case in cases if any(part in case for part in options.only)]
        if not chosen:
            return
        if suite in shared:
            yield from run(device, chosen, options.jobs, cache, shared, options.peers)
            return
        run = functools.partial(run, sizes=options.sizes) if suite == "kernels" else run
        yield from ((suite, row) for row in run(device, chosen, options.jobs, cache))

    def measure(suite: str, cache: Path) -> None:
        columns = None
        for owner, row in rows_of(suite, cache):
            header, _, line = table([row]).splitlines()
            print(*[header] * (header != columns), line, sep="\n", file=sys.stderr, flush=True)
            columns = header
            results.setdefault(owner, []).append(row)
            save()

    for suite in options.suites:
        if suite not in shared[1:]:  # One run gives the rows of both.
            with tempfile.TemporaryDirectory() as cache, allocator.conditions(stock_allocator):
                attempt(f"the suite {suite}", measure, suite, Path(cache))
    save()
    (options.out / f"{device}.md").write_text(report(results))
    print(report(results))
    if any("inductor ms" in row for row in results.get("models", [])):
        plot(results, options.out / f"{device}.png")
    sys.exit(bool(FAILURES))


if __name__ == "__main__":
    main()
