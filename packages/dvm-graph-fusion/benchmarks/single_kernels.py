"""Single kernels, at sizes from one that fits the cache to one that does not."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import allocator
import torch
from harness import Row, Worker, attempt, check, contenders, heat, ratios, release, with_backend
from kernel_cases import KERNELS, make_inputs
from timing import interleaved, seconds, seconds_in_turn
from torch.utils._pytree import tree_leaves

SIZES = ("cache", "middle", "memory")
SHAPES = {
    "cpu": {"cache": (64, 1024), "middle": (2048, 1024), "memory": (16384, 1024)},
    "cuda": {"cache": (1024, 2048), "middle": (4096, 4096), "memory": (16384, 4096)},
}
ROUNDS = 9
TURN_SECONDS = 0.01


def timer(call: Callable[[], Any], device: str) -> Callable[[], float]:
    """On the GPU the calls are replayed from a CUDA graph, so that Python's time is left out."""
    call()
    if device == "cpu":
        return functools.partial(seconds_in_turn, call, TURN_SECONDS)
    graph, calls = torch.cuda.CUDAGraph(), 10
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return lambda: seconds(graph.replay, device, 3) / calls


class Bench:
    def __init__(self, device: str) -> None:
        self.device = device
        self.compiled: dict[tuple[str, str], dict[str, Callable[..., Any]]] = {}
        torch._dynamo.config.recompile_limit = 64

    def inputs(self, name: str, size: str) -> list[torch.Tensor]:
        return make_inputs(KERNELS[name][1], SHAPES[self.device][size], self.device)

    def prepare(self, name: str, size: str) -> bool:
        function, inputs = KERNELS[name][0], functools.partial(self.inputs, name, size)
        runs = {
            backend: with_backend(function, backend, dynamic=False)
            for backend in ("eager", *contenders(self.device))
        }
        expected = function(*inputs())
        heat(functools.partial(runs["dvm"], *inputs()), self.device)
        for backend in contenders(self.device):
            check(f"{name} with {backend}", runs[backend](*inputs()), expected, self.device)
        self.compiled[name, size] = runs
        del expected
        release(self.device)
        return True

    def measure(self, name: str, size: str) -> Row:
        inputs, runs = self.inputs(name, size), self.compiled.pop((name, size))
        moved = sum(t.nbytes for t in [*inputs, *tree_leaves(runs["eager"](*inputs))])
        calls = {backend: functools.partial(run, *inputs) for backend, run in runs.items()}
        calls["copy"] = inputs[0].clone
        times = interleaved({key: timer(call, self.device) for key, call in calls.items()}, ROUNDS)
        copy_rate = 2 * inputs[0].nbytes / times.pop("copy")
        return {
            "kernel": name,
            "size": size,
            **{f"{backend} µs": taken * 1e6 for backend, taken in times.items()},
            **ratios(times),
            "share of copy bandwidth": moved / times["dvm"] / copy_rate,
        }

    def measure_huge_pages(self, name: str, size: str) -> Row:
        """For a process with the stock allocator, where each large result gets new pages."""
        self.prepare(name, size)
        inputs, runs = self.inputs(name, size), self.compiled.pop((name, size))
        timers = {
            backend: timer(functools.partial(runs[backend], *inputs), self.device)
            for backend in ("inductor", "dvm")
        }
        timers["small pages"] = allocator.huge_pages(False)(timers["dvm"])
        times = interleaved(timers, ROUNDS)
        return {
            "gain from huge pages": times["small pages"] / times["dvm"],
            "stock allocator vs Inductor": times["inductor"] / times["dvm"],
        }


def run(
    device: str, names: Sequence[str], jobs: int, cache: Path, sizes: Sequence[str] = SIZES
) -> Iterator[Row]:
    cases = [(name, size) for name in names for size in sizes]
    start = functools.partial(Worker, cache, "single_kernels", "Bench", device)
    workers = [start() for _ in range(min(jobs, len(cases)))]
    owners = {case: workers[number % len(workers)] for number, case in enumerate(cases)}
    stock = None
    if device == "cpu" and "memory" in sizes:
        with allocator.conditions(stock=True):
            stock = start()

    def ask(worker: Worker, method: str, case: tuple[str, str]) -> Any:
        return attempt(", ".join(case), worker.call, method, *case)

    def prepare(worker: Worker) -> list[tuple[str, str]]:
        return [case for case in cases if owners[case] is worker and ask(worker, "prepare", case)]

    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(len(workers)))
        stack.callback(lambda: list(pool.map(Worker.close, filter(None, [*workers, stock]))))
        prepared = set().union(*pool.map(prepare, workers))
        for case in filter(prepared.__contains__, cases):
            if row := ask(owners[case], "measure", case):
                if stock and row["size"] == "memory":
                    row |= ask(stock, "measure_huge_pages", case) or {}
                    stock.pause()
                yield row
