"""Fixed costs: a cold start, launching, stacking, planning, partitioning, and recording."""

import copy
import functools
import gc
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from harness import Row, Worker, check, heat
from timing import interleaved, seconds, timed
from torch._subclasses import FakeTensorMode

import dvm_graph_fusion as dvm
from dvm_graph_fusion._frontend.rewrite import fuse_graph
from dvm_graph_fusion._options import Options
from dvm_graph_fusion._routes.graph_function import add_region_call


def ten_ops(shift: float) -> Callable[..., torch.Tensor]:
    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return ((x * y + shift).tanh() - (x - y).abs().sqrt() / 3).exp() * x

    return function


def momentum(*tensors: list[torch.Tensor]) -> None:
    for parameter, velocity, gradient in zip(*tensors, strict=True):
        parameter.sub_(velocity.mul_(0.9).add_(gradient), alpha=0.01)


def chain(nodes: int) -> torch.fx.Graph:
    """Fusible and unfusible ops in turn, the worst case for partitioning."""
    with FakeTensorMode():
        value = torch.empty(8)
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    for step in range(nodes):
        node.meta["val"] = value
        op = torch.ops.aten.cumsum.default if step % 2 else torch.ops.aten.add.Tensor
        node = graph.call_function(op, (node, 0 if step % 2 else 1))
    node.meta["val"] = value
    graph.output((node,))
    return graph


class Bench:
    def __init__(self, device: str) -> None:
        self.device = device

    def measure(self) -> list[Row]:
        cold = self.cold_call()
        stacks = [self.stack()] if self.device == "cuda" else []
        rows = [
            cold,
            self.launch(),
            *stacks,
            self.plan(),
            self.first_fused_call(),
            self.partition(),
        ]
        keys = ("cost", "measured", "beside", "its time", "unit")
        return [dict(zip(keys, row, strict=True)) | {"ratio": row[1] / row[3]} for row in rows]

    def cold_call(self) -> tuple[Any, ...]:
        """It must come first: this process has run nothing yet, and every cache is empty."""
        x, y = torch.randn(2, 256, 256, device=self.device)
        function = ten_ops(0.25)
        eager = seconds(lambda: function(x, y), self.device)
        ours = seconds(lambda: dvm.fuse(function)(x, y), self.device)
        check("a cold call", dvm.fuse(function)(x, y), function(x, y), self.device)
        assert dvm.report().regions
        return "a new machine's first fused call", ours * 1e3, "eager's first", eager * 1e3, "ms"

    def launch(self) -> tuple[Any, ...]:
        x, y = torch.randn(2, 64, device=self.device)
        dvm.fuse(lambda x, y: x * y + x)(x, y)
        run = dvm.report().regions[-1]._run
        check("a launch", run(x, y), x * y + x, self.device)
        calls = {"ours": lambda: run(x, y), "eager": lambda: x * y + x}
        times = interleaved(
            {k: lambda c=c: seconds(c, self.device, 2000) for k, c in calls.items()}, 9
        )
        return (
            "launching a planned kernel",
            times["ours"] * 1e6,
            "two eager ops",
            times["eager"] * 1e6,
            "µs",
        )

    def stack(self) -> tuple[Any, ...]:
        sizes = [64 * (1 + n % 16) for n in range(64)]
        start = [[torch.randn(size, device=self.device) for size in sizes] for _ in range(3)]
        momentum(*(expected := copy.deepcopy(start)))
        calls = {}
        for backend in ("dvm", "inductor"):
            run = torch.compile(momentum, backend=backend)
            calls[backend] = functools.partial(run, *copy.deepcopy(start))
            heat(calls[backend], self.device)
            run(*(actual := copy.deepcopy(start)))
            check(f"an update with {backend}", actual, expected, self.device)
        times = interleaved(
            {k: lambda c=c: seconds(c, self.device, 50) for k, c in calls.items()}, 9
        )
        ours, theirs = times["dvm"] * 1e6, times["inductor"] * 1e6
        return "updating 64 small tensors", ours, "Inductor's", theirs, "µs"

    def plan(self) -> tuple[Any, ...]:
        def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.layer_norm(x + 1, (64,), weight, weight).relu()

        weight = torch.randn(64, device=self.device)
        inputs = [torch.randn(rows, 64, device=self.device) for rows in range(2, 102)]
        run = torch.compile(norm, backend="dvm", dynamic=True)
        check("a dynamic kernel", run(inputs[0], weight), norm(inputs[0], weight), self.device)
        first, again = (
            statistics.median(seconds(lambda x=x: run(x, weight), self.device) for x in inputs[1:])
            for _ in range(2)
        )
        return "planning a new shape", (first - again) * 1e6, "a planned call", again * 1e6, "µs"

    def first_fused_call(self) -> tuple[Any, ...]:
        x, y = torch.randn(2, 256, 256, device=self.device)
        wrappers = {"ours": dvm.fuse, "inductor": lambda f: torch.compile(f, dynamic=False)}
        shifts = iter(range(1000))

        def first_call(wrap: Callable[..., Any]) -> float:
            torch.compiler.reset()
            function = ten_ops(next(shifts) + 0.5)
            run = wrap(function)
            elapsed = seconds(lambda: run(x, y), self.device)
            check("a new function", run(x, y), function(x, y), self.device)
            return elapsed

        # The median leaves out each compiler's one-time set-up.
        times = interleaved({k: lambda w=w: first_call(w) for k, w in wrappers.items()}, 5)
        return (
            "first call of fuse()",
            times["ours"] * 1e3,
            "Inductor's",
            times["inductor"] * 1e3,
            "ms",
        )

    def partition(self) -> tuple[Any, ...]:
        def time_for(nodes: int) -> float:
            graph = chain(nodes)
            gc.collect()
            fusing = functools.partial(fuse_graph, graph, Options(), add_region_call, donate=True)
            fused, elapsed = timed(fusing)
            assert len(fused.programs) == nodes // 2
            return elapsed

        return "fusing 60,000 nodes", time_for(60_000), "6,000 nodes", time_for(6_000), "s"


def run(device: str, names: Any, jobs: int, cache: Path) -> Iterator[Row]:
    worker = Worker(cache, "overheads", "Bench", device)
    yield from worker.call("measure")
    worker.close()
