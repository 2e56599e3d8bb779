"""Code that is not a model's: a stencil, images, a graph, a cache's row and an optimizer."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import models
import torch
import torch.nn.functional as F
from fusing import settle
from harness import Row, attempt, check, started, with_backend
from timing import interleaved, seconds
from torch import Tensor

import dvm_graph_fusion as dvm

OPTIMIZERS = {f"clipping + AdamW, {name}": name for name in ("GPT-2", "Llama")}
FUSED_ADAM = "eager, fused=True"


def stencil(u: Tensor) -> Tensor:
    inner = u[1:-1, 1:-1]
    return inner + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)


def resize(images: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    small = F.interpolate(images.float(), size=(224, 224), mode="bilinear")
    return (small / 255 - mean) / spread


def messages(nodes: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    sent = (nodes[sources] - nodes[targets]).relu() * weights[:, None]
    return torch.zeros_like(nodes).index_add_(0, targets, sent)


def write_row(cache: Tensor, row: Tensor) -> Tensor:
    cache[700] = row
    return cache


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "float64 stencil": stencil,
    "uint8 resize and normalise": resize,
    "graph network's gather": messages,
    "one row of an 8 MB cache": write_row,
}
CASES = (*FUNCTIONS, *OPTIMIZERS)


def make_inputs(function: Callable[..., Tensor], scale: int) -> list[Tensor]:
    torch.manual_seed(0)
    if function is stencil:
        return [torch.randn(512 * scale, 1024, dtype=torch.float64)]
    if function is resize:
        images = torch.randint(256, (8 * scale, 3, 375, 500), dtype=torch.uint8)
        return [images, torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 0.5]
    if function is messages:
        nodes, edges = 5000 * scale, 40_000 * scale
        return [torch.randn(nodes, 64), *torch.randint(nodes, (2, edges)), torch.rand(edges)]
    return [torch.randn(2048, 1024), torch.randn(1024)]


class Bench:
    def __init__(self, case: str, device: str) -> None:
        self.case, self.device = case, device
        self.calls: dict[str, Callable[[], Any]] = {}

    def prepare(self) -> bool:
        if self.case in OPTIMIZERS:
            self._prepare_optimizers()
        else:
            self._prepare_function(FUNCTIONS[self.case])
        for way in {"dvm", "fuse"} & self.calls.keys():
            settle(self.calls[way], self.device)
        return True

    def _prepare_function(self, function: Callable[..., Tensor]) -> None:
        inputs = [
            x.to(self.device) for x in make_inputs(function, 16 if self.device == "cuda" else 1)
        ]
        expected = function(*copy.deepcopy(inputs))
        ways = {way: with_backend(function, way) for way in ("eager", "inductor", "dvm")}
        for way, run in (ways | {"fuse": dvm.fuse(function)}).items():
            call = self.calls[way] = functools.partial(run, *copy.deepcopy(inputs))
            check(f"{self.case} with {way}", [call() for _ in range(3)][-1], expected, "cpu")

    def _prepare_optimizers(self) -> None:
        """Over a model's parameters in float32. The gradients stay, and are clipped again."""
        torch.manual_seed(0)
        with torch.device(self.device):
            model, _ = models.build(OPTIMIZERS[self.case], "training", self.device)
        before = [parameter.detach() for parameter in model.parameters()]
        gradients = [torch.randn_like(parameter) for parameter in before]
        changes = {}
        for way in (FUSED_ADAM, "dvm"):
            parameters = [torch.nn.Parameter(old.clone()) for old in before]
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            optimizer = torch.optim.AdamW(
                parameters, **{"fused" if way == FUSED_ADAM else "foreach": True}
            )
            step = functools.partial(clip_and_step, parameters, optimizer)
            call = self.calls[way] = with_backend(step, "dvm" if way == "dvm" else "eager")
            for _ in range(3):
                call()
            changes[way] = [new.detach() - old for new, old in zip(parameters, before, strict=True)]
            check(f"{self.case} with {way}", changes[way], changes[FUSED_ADAM], "cpu")

    def measure(self) -> Row:
        timers = {}
        for way, call in self.calls.items():
            repeats = max(1, int(0.03 / min(seconds(call, self.device) for _ in range(3))))
            timers[way] = functools.partial(seconds, call, self.device, repeats)
        times = interleaved(timers, 9)
        row = {"work": self.case, **{f"{way} µs": time * 1e6 for way, time in times.items()}}
        peers = {"eager": "eager", "inductor": "Inductor", FUSED_ADAM: "fused=True"}
        return row | {
            f"speed vs {peers[way]}": times[way] / times["dvm"] for way in peers if way in times
        }


def clip_and_step(parameters: list[Any], optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()


def run(device: str, cases: Sequence[str], jobs: int, cache: Path) -> Iterator[Row]:
    with started(cache, "everyday", [(case,) for case in cases], device) as workers:
        with ThreadPoolExecutor(jobs) as pool:
            ready = pool.map(lambda key: attempt(key[0], workers[key].call, "prepare"), workers)
            prepared = [key for key, succeeded in zip(workers, ready, strict=True) if succeeded]
        for key in prepared:
            yield workers[key].call("measure")
