"""Whole models under ``fuse`` and under the backend: the wait, the step and peak memory.

The two suites share their cases and one run, so that each peer compiles a model once.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import INTERPRETER, Row, Worker, attempt, ratios, started
from model_bench import FIRST_CALLS
from models import MODELS
from timing import interleaved

DECODE = "Llama decode"
CASES = (
    *(f"{model} inference" for model in MODELS),
    "BERT 1x128 inference",
    *(f"{model} training" for model in MODELS),
    DECODE,
)
OURS = {"fuse": "fuse", "models": "dvm"}
"""The way that each suite measures."""

RIVALS = {"inductor": "Inductor", "regional": "regional"}
PEERS = (*RIVALS, "aot_eager")
BACKENDS = ("aot_eager", "inductor", "dvm")

Key = tuple[str, ...]


@dataclass(frozen=True)
class Figures:
    """What was measured of one case, by way."""

    case: str
    first: dict[str, list[float]]
    """Seconds with empty caches: to wrap the model, then for each call."""
    times: dict[str, float]
    peaks: dict[str, int]
    notes: dict[str, Row]


def run(
    device: str,
    cases: Sequence[str],
    jobs: int,
    cache: Path,
    suites: Sequence[str],
    peers: Sequence[str],
) -> Iterator[tuple[str, Row]]:
    """Each row with its suite. ``jobs`` cases compile at the same time; steps are timed alone."""
    for start in range(0, len(cases), jobs):
        batch = cases[start : start + jobs]
        keys = [(case, way) for case in batch for way in _ways(case, suites, peers)]
        if not keys:
            continue
        measured: list[Figures] = []
        with started(cache, "model_bench", keys, device) as workers:
            first = _first_calls(workers, jobs)
            for case in batch:
                figures = attempt(case, _measure, case, workers, first, device)
                if figures and "fuse" in figures.times:
                    yield "fuse", _fuse_row(figures)
                if figures and "dvm" in figures.times:
                    measured.append(figures)
        again = [(f.case, way) for f in measured for way in BACKENDS[1:] if way in f.times]
        warm = _warm_calls(again, jobs, cache, device) if again else {}
        for figures in measured:
            yield "models", _backend_row(figures, warm)


def _ways(case: str, suites: Sequence[str], peers: Sequence[str]) -> list[str]:
    ways = [*(OURS[suite] for suite in suites), *peers]
    if case == DECODE:  # fuse has suites of its own for this, and blocks would each recompile.
        return [way for way in ways if way in BACKENDS] if "dvm" in ways else []
    return [way for way in ways if way != "aot_eager" or "dvm" in ways]


def _first_calls(workers: Mapping[Key, Worker], jobs: int) -> dict[Key, list[float]]:
    """The times of each worker's first calls and of as many eager ones, unless it fails."""
    first: dict[Key, Any] = {}
    alive = dict(workers)

    def ask(key: Key, method: str) -> Any:
        if key not in alive:
            return None
        if answer := attempt(" with ".join(key), lambda: [alive[key].call(method)]):
            alive[key].pause()
            return answer[0]
        return alive.pop(key).close()  # which frees its memory

    with ThreadPoolExecutor(jobs) as pool:  # Memory does not allow all the eager steps at once.
        list(pool.map(lambda key: ask(key, "warm_up"), workers))
    for key in [key for key in alive if key[1] == "fuse"]:  # Its wait is short, so it runs alone.
        if elapsed := ask(key, "eager_call"):
            first[key[0], "eager"] = [elapsed] * FIRST_CALLS
        first[key] = ask(key, "first_calls")
    with ThreadPoolExecutor(3 * jobs if jobs > 1 else 1) as pool:
        compilers = [key for key in alive if key[1] != "fuse"]
        compiled = pool.map(lambda key: ask(key, "first_calls"), compilers)
        first.update(zip(compilers, compiled, strict=True))
    with ThreadPoolExecutor(jobs) as pool:
        ours = [key for key in alive if key[1] in OURS.values()]
        list(pool.map(lambda key: ask(key, "settle"), ours))
    return {key: times for key, times in first.items() if key in alive or key[1] == "eager"}


def _warm_calls(keys: Sequence[Key], jobs: int, cache: Path, device: str) -> dict[Key, float]:
    """The first call of a new process, with the caches that the last one left."""
    with started(cache, "model_bench", keys, device) as workers:

        def ask(key: Key, *request: Any) -> Any:
            return attempt(" with ".join(key) + ", warm", workers[key].call, *request)

        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda key: ask(key, "warm_up"), keys))
            answers = list(pool.map(lambda key: ask(key, "first_calls", 1), keys))
    return {key: times[1] for key, times in zip(keys, answers, strict=True) if times}


def _measure(
    case: str, every: Mapping[Key, Worker], first: Mapping[Key, list[float]], device: str
) -> Figures | None:
    workers = {key[1]: worker for key, worker in every.items() if key[0] == case and key in first}
    ours = {way: workers[way] for way in OURS.values() if way in workers}
    if not ours:
        return None
    if device == "cuda" and "dvm" in ours:
        ours[INTERPRETER] = ours["dvm"]
    # Several, so that the host runs ahead, as it does in a loop.
    repeats = 8 if device == "cuda" and case != DECODE else 1
    timers = {
        way: functools.partial(worker.call, "time_step", way, repeats)
        for way, worker in {"eager": next(iter(ours.values())), **workers, **ours}.items()
    }
    times = interleaved(timers, 5 if device == "cuda" else 15)
    peaks = {way: worker.call("peak_bytes") for way, worker in workers.items()}
    for worker in workers.values():
        worker.call("release")
    notes: dict[str, Row] = {}
    for way, worker in ours.items():
        notes[way] = worker.call("replays") if way == "fuse" else {}
        checked = attempt(f"the check of {case} with {way}", worker.call, "check", way)
        notes[way] |= checked or {"error": "FAILED"}
        attempt(case, worker.call, "release")
    starts = {key[1]: calls for key, calls in first.items() if key[0] == case}
    return Figures(case, starts, times, peaks, notes)


def _against_best_peer(figures: Figures, way: str) -> Row:
    times, peaks = figures.times, figures.peaks
    best = min((peer for peer in ("eager", *RIVALS) if peer in times), key=times.__getitem__)
    row: Row = {"best peer": best, "speed vs best peer": times[best] / times[way]}
    if "inductor" in peaks:
        row["memory vs Inductor"] = peaks[way] / peaks["inductor"]
    return row


def _fuse_row(figures: Figures) -> Row:
    first, times = figures.first, figures.times
    ways = [way for way in ("fuse", *RIVALS) if way in times]
    waits = {way: sum(first[way]) - sum(first["eager"]) for way in ways}
    row: Row = {"model": figures.case}
    row |= {f"{way} wait s": wait for way, wait in waits.items()}
    row |= {f"{way} ms": times[way] * 1e3 for way in ("eager", *ways)}
    row |= {f"{way} GiB": figures.peaks[way] / 2**30 for way in ways}
    row["speed vs eager"] = times["eager"] / times["fuse"]
    # A wait of less than an eager step is noise, and may be negative.
    waits = {way: max(wait, times["eager"]) for way, wait in waits.items()}
    for way in ways[1:]:
        row[f"sooner than {RIVALS[way]}"] = waits[way] / waits["fuse"]
        row[f"speed vs {RIVALS[way]}"] = times[way] / times["fuse"]
    return row | _against_best_peer(figures, "fuse") | figures.notes["fuse"]


def _backend_row(figures: Figures, warm: Mapping[Key, float]) -> Row:
    case, times = figures.case, figures.times
    cold = {way: figures.first[way][1] for way in BACKENDS if way in times}
    row: Row = {"model": case}
    row |= {f"{way} ms": time * 1e3 for way, time in times.items() if way != "fuse"}
    row |= ratios(times) | _against_best_peer(figures, "dvm")
    row |= {f"{way} first s": time for way, time in cold.items()}
    if "inductor" in cold:
        row["times sooner"] = cold["inductor"] / cold["dvm"]
    row |= {f"{key[1]} warm s": time for key, time in warm.items() if key[0] == case}
    return row | figures.notes["dvm"]
