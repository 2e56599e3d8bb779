"""One decode step with a static cache, beside Inductor's CUDA graphs, and with int8 weights."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fusing import load, settle
from harness import Row, attempt, check, started
from timing import interleaved, seconds

import dvm_graph_fusion as dvm

CASES = ("Llama step",)
EAGER, GRAPHS, TUNED, FUSE, FUSE_INT8 = WAYS = (
    "eager",
    "Inductor, reduce-overhead",
    "the same, with coordinate descent",
    "fuse",
    "fuse, int8 weights",
)
STEPS, CACHE_LENGTH = 100, 256


class Int8Linear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("scales", weight.abs().amax(1) / 127)
        self.register_buffer(
            "weight", (weight / self.scales[:, None]).round().clamp(-127, 127).char()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scales


def quantize(model: torch.nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, Int8Linear(module.weight.detach()))


def step(model: Any, cache: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, None, None, cache).logits  # Its name differs between versions.


class Bench:
    def __init__(self, way: str, device: str) -> None:
        from transformers import StaticCache

        torch.set_grad_enabled(False)
        self.way, self.device = way, device
        self.model, _, self.prompt = load("Llama", "decode", device)
        if way == FUSE_INT8:
            quantize(self.model)
        self.cache = StaticCache(self.model.config, max_cache_len=CACHE_LENGTH)
        self.tokens = torch.randint(1000, (STEPS, 1, 1), device=device).unbind()
        self.step = self.eager_step = functools.partial(step, self.model, self.cache)

    def start(self) -> None:
        self.cache.reset()
        self.eager_step(self.prompt)

    def steps(self, count: int = STEPS) -> torch.Tensor:
        """The tokens are given, so that no step waits for the host."""
        for token in self.tokens[:count]:
            logits = self.step(token)
        return logits

    def time_step(self, count: int = STEPS) -> float:
        self.start()
        return seconds(functools.partial(self.steps, count), self.device) / count

    def prepare(self) -> bool:
        self.start()
        expected = self.steps(8)
        if self.way in (GRAPHS, TUNED):
            options = {"triton.cudagraphs": True, "coordinate_descent_tuning": self.way == TUNED}
            self.step = torch.compile(self.eager_step, options=options)
        elif self.way != EAGER:
            self.step = dvm.fuse(self.eager_step)
            settle(functools.partial(self.time_step, 8), self.device, calls=1)
        self.time_step(8)
        self.start()
        check(
            self.way,
            self.steps(8),
            expected,
            self.device,
            noise=2e-2 if self.device == "cuda" else 1e-5,
        )
        return True


def run(device: str, cases: Any, jobs: int, cache: Path) -> Iterator[Row]:
    ways = WAYS if device == "cuda" else (EAGER, FUSE, FUSE_INT8)
    with started(cache, "decoding", [(way,) for way in ways], device) as workers:
        with ThreadPoolExecutor(jobs) as pool:
            ready = pool.map(lambda way: attempt(way, workers[way,].call, "prepare"), ways)
            prepared = [way for way, succeeded in zip(ways, ready, strict=True) if succeeded]
        timers = {way: functools.partial(workers[way,].call, "time_step") for way in prepared}
        times = interleaved(timers, 5)
        for way, time in times.items():
            yield {"way": way, "ms a step": time * 1e3, "over fuse's": time / times.get(FUSE, time)}
