"""Checking, tables and worker processes for the benchmarks."""

import contextlib
import gc
import importlib
import itertools
import os
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Row = dict[str, Any]

INTERPRETER = "interpreter"
"""dvm with ``specialize=False``."""

FAILURES: list[str] = []
"""What has failed in this run."""


def attempt(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """The function's result; or None, once its failure is printed and noted."""
    try:
        return function(*args)
    except Exception:
        FAILURES.append(name)
        print(f"FAILED: {name}\n{traceback.format_exc(limit=-2)}", file=sys.stderr, flush=True)
        return None


def float_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def with_backend(function: Callable[..., Any], backend: str, **options: Any) -> Callable[..., Any]:
    if backend == INTERPRETER:
        return torch.compile(function, backend="dvm", options={"specialize": False}, **options)
    return function if backend == "eager" else torch.compile(function, backend=backend, **options)


def contenders(device: str) -> tuple[str, ...]:
    return "inductor", "dvm", *[INTERPRETER] * (device == "cuda")


def heat(call: Callable[[], Any], device: str, calls: int = 8) -> None:
    """Runs something until its kernels are hot and their specialized builds are in use."""
    from dvm_graph_fusion._targets import target_for
    from dvm_graph_fusion._targets.cpu.builds import cpu_builds

    if device == "cpu":
        # Small kernels would otherwise take up to 4,096 calls. The first call may be a recording.
        with cpu_builds().at_once():
            for _ in range(max(1, min(calls, 3))):
                call()
        return
    for _ in range(calls):
        call()
    builds = target_for(torch.device("cuda", torch.cuda.current_device())).machines.builds
    wait(build for build in builds.values() if isinstance(build, Future))
    call()


def ratios(times: Mapping[str, float]) -> Row:
    if "inductor" not in times:
        return {}
    names = {"dvm": "speed vs Inductor", INTERPRETER: "interpreter vs Inductor"}
    return {name: times["inductor"] / times[key] for key, name in names.items() if key in times}


def release(device: str) -> None:
    """Leaves the memory that is not in use to other processes."""
    if device == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(step: Callable[[], Any], device: str, parameters: Iterable[torch.Tensor]) -> int:
    gc.collect()  # Compiling and checking leave tensors in reference cycles.
    if device == "cuda":
        # A CUDA graph's pool looks free, though only that graph can use it.
        pools = [s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
        torch.cuda.reset_peak_memory_stats()
        step()
        held = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
        return torch.cuda.max_memory_allocated() + held
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) + sum(p.nbytes for p in parameters)


def check(
    name: str, actual: Any, eager: Any, device: str, truth: Any = None, noise: float | None = None
) -> float:
    """Close to eager; or, given more precise results, at most twice as far from them as eager.

    Given only ``noise``, eager's distance from such results, that allows three times it from eager.
    """
    if truth is not None:
        error, limit = distance(actual, truth), 2 * distance(eager, truth)
    elif noise is not None:
        error, limit = distance(actual, eager), 3 * noise
    else:
        error, limit = distance(actual, eager), 2e-2 if device == "cuda" else 1e-3
    if not error <= limit:
        raise AssertionError(f"{name} has a relative error of {error:.1e}, over {limit:.1e}")
    return error


def distance(actual: Any, expected: Any) -> float:
    """Over all outputs together, so that a gradient which is only rounding noise does not count."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    error = sum(float((a.float() - b.float()).norm()) ** 2 for a, b in pairs)
    return (error / sum(float(b.float().norm()) ** 2 for _, b in pairs)) ** 0.5


def table(rows: Sequence[Row]) -> str:
    """As Markdown. A row may lack some columns."""

    def cell(value: Any) -> str:
        if isinstance(value, float) and 0 < abs(value) < 0.01:
            return f"{value:.1e}"
        if isinstance(value, float):
            return (
                f"{value:.0f}"
                if value >= 100
                else f"{value:.1f}"
                if value >= 10
                else f"{value:.2f}"
            )
        return str(value)

    columns = list(dict.fromkeys(itertools.chain(*rows)))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Worker:
    """A new process that builds one object, with every compiler cache in ``cache``."""

    def __init__(self, cache: Path, module: str, name: str, *args: Any) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        variables = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR")
        variables += ("CUDA_CACHE_PATH",)  # the driver's, which NVRTC uses too
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-W", "ignore", __file__, str(theirs.fileno())],
            env={**os.environ, **dict.fromkeys(variables, str(cache))},
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        self._connection.send((module, name, args))

    def call(self, method: str, *args: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        self._connection.send((method, args))
        succeeded, result = self._connection.recv()
        if not succeeded:
            raise RuntimeError(result)
        return result

    def pause(self) -> None:
        """Until the next call, so that its background builds do not slow what is timed next."""
        self._process.send_signal(signal.SIGSTOP)

    def close(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(OSError):  # It may have died.
            self._connection.send(None)
        self._process.wait()


@contextlib.contextmanager
def started(
    cache: Path, module: str, keys: Iterable[tuple[str, ...]], device: str
) -> Iterator[dict[tuple[str, ...], Worker]]:
    """For each key a ``Bench(*key, device)`` with empty caches. They all start at the same time."""
    workers = {
        key: Worker(cache / re.sub(r"\W+", "-", " ".join(key)), module, "Bench", *key, device)
        for key in keys
    }
    try:
        yield workers
    finally:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(Worker.close, workers.values()))


def _serve(connection: Connection) -> None:
    module, name, args = connection.recv()
    served = getattr(importlib.import_module(module), name)(*args)
    while (request := connection.recv()) is not None:
        try:
            connection.send((True, getattr(served, request[0])(*request[1])))
        except Exception:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
