"""The clocks of every package's benchmarks. Each benchmarks folder links to this file."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Timers = Mapping[str, Callable[[], float]]


def hardware(device: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    processor = f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()} ({processor}), torch {torch.__version__}"
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def timed(function: Callable[..., Result], *args: Any) -> tuple[Result, float]:
    """The result of one call, and its seconds on the host."""
    start = time.perf_counter()
    result = function(*args)
    return result, time.perf_counter() - start


def seconds(function: Callable[[], Any], device: str, repeats: int = 1) -> float:
    """The mean time of a call, including the work that it queues on the device."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


def seconds_in_turn(function: Callable[[], Any], turn_seconds: float) -> float:
    """The mean time of a call on the host, over a turn of that length.

    The clock ends the turn: a count chosen during a stall would time cold calls in every round.
    """
    start, elapsed, calls = time.perf_counter(), 0.0, 0
    while elapsed < turn_seconds:
        function()
        elapsed, calls = time.perf_counter() - start, calls + 1
    return elapsed / calls


def gpu_seconds(function: Callable[[], Any], repeats: int) -> float:
    """The calls queue up behind a wait on the GPU, so their cost on the host is hidden."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**6 * repeats)
    start.record()
    for _ in range(repeats):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def interleaved(timers: Timers, rounds: int) -> dict[str, float]:
    """Medians, with the contenders taking turns so that noise hits them alike."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}
