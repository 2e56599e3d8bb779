"""Timing, checking and worker processes for the benchmarks."""

import importlib
import os
import platform
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Row = dict[str, Any]

INTERPRETER = "interpreter"
"""dvm with ``specialize=False``."""


def hardware(device: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    processor = f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()} ({processor}), torch {torch.__version__}"
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def float_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def with_backend(function: Callable[..., Any], backend: str, **options: Any) -> Callable[..., Any]:
    if backend == INTERPRETER:
        return torch.compile(function, backend="dvm", options={"specialize": False}, **options)
    return function if backend == "eager" else torch.compile(function, backend=backend, **options)


def contenders(device: str) -> tuple[str, ...]:
    return "aot_eager", "inductor", "dvm", *[INTERPRETER] * (device == "cuda")


def heat(call: Callable[[], Any]) -> None:
    """Runs something until its kernels are hot and their specialized builds are in use."""
    from dvm_graph_fusion._targets import target_for

    for _ in range(8):
        call()
    builds = target_for(torch.device("cuda", torch.cuda.current_device())).machines.builds
    wait(build for build in builds.values() if isinstance(build, Future))
    call()


def ratios(times: Mapping[str, float]) -> Row:
    names = {"dvm": "speed vs Inductor", INTERPRETER: "interpreter vs Inductor"}
    return {name: times["inductor"] / times[key] for key, name in names.items() if key in times}


def seconds(function: Callable[[], Any], device: str, repeats: int = 1) -> float:
    """The mean time of a call, including the work that it queues on the device."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Medians, with the contenders taking turns so that noise hits them alike."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def check(name: str, actual: Any, eager: Any, device: str, truth: Any = None) -> None:
    """Close to eager; or, given more precise results, at most twice as far from them as eager."""
    if truth is None:
        error, limit = _distance(actual, eager), 2e-2 if device == "cuda" else 1e-3
    else:
        error, limit = _distance(actual, truth), 2 * _distance(eager, truth)
    if not error <= limit:
        raise AssertionError(f"{name} has a relative error of {error:.1e}, over {limit:.1e}")


def _distance(actual: Any, expected: Any) -> float:
    """Over all outputs together, so that a gradient which is only rounding noise does not count."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    error = sum(float((a.float() - b.float()).norm()) ** 2 for a, b in pairs)
    return (error / sum(float(b.float().norm()) ** 2 for _, b in pairs)) ** 0.5


def table(rows: Sequence[Row]) -> str:
    """As Markdown."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return (
                f"{value:.0f}"
                if value >= 100
                else f"{value:.1f}"
                if value >= 10
                else f"{value:.2f}"
            )
        return str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([*map(cell, row.values())] for row in rows)]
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
        self._connection.send((method, args))
        succeeded, result = self._connection.recv()
        if not succeeded:
            raise RuntimeError(result)
        return result

    def close(self) -> None:
        self._connection.send(None)
        self._process.wait()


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
