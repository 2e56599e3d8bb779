"""Single kernels, at a size that fits the cache and at one that does not."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import (
    Row,
    Worker,
    check,
    contenders,
    float_dtype,
    heat,
    interleaved,
    ratios,
    seconds,
    with_backend,
)
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

SHAPES = {
    "cpu": {"cache": (64, 1024), "memory": (16384, 1024)},
    "cuda": {"cache": (1024, 2048), "memory": (16384, 4096)},
}
HEAD = 128


def adam(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
    mean.mul_(0.9).add_(grad, alpha=0.1)
    square.mul_(0.99).addcmul_(grad, grad, value=0.01)
    return param.addcdiv_(mean, square.sqrt() + 1e-3, value=-1e-3), mean, square


def momentum(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
    velocity.mul_(0.9).add_(grad + 0.01 * param)
    return param.sub_(velocity, alpha=1e-3), velocity


def rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    wide = total.float()
    return total, weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def layer_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    return aten.native_layer_norm_backward(
        grad, x, weight.shape, mean, rstd, weight, weight, [True, True, True]
    )


def rms_norm_backward(grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    normal, scaled = x * rstd, (grad * weight).float()
    dx = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (grad * normal).sum(0).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.view(x.shape[0], -1, HEAD).transpose(0, 1)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat((-high, low), -1) * sin


# The letters name the inputs: a matrix, a positive one, a transposed one, a row, a column,
# a float32 column, a table of angles, labels.
KERNELS: dict[str, tuple[Callable[..., Any], str]] = {
    "SwiGLU": (lambda a, b: F.silu(a) * b, "mm"),
    "GeGLU": (lambda a, b: F.gelu(a) * b, "mm"),
    "bias + tanh GELU": (lambda x, bias: F.gelu(x + bias, approximate="tanh"), "mr"),
    "Adam": (adam, "mmmp"),
    "SGD with momentum": (momentum, "mmm"),
    "LayerNorm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), "mrr"),
    "LayerNorm backward": (layer_norm_backward, "mmssr"),
    "add + RMSNorm": (rms_norm, "mmr"),
    "RMSNorm backward": (rms_norm_backward, "mmsr"),
    "softmax": (lambda x: x.softmax(-1), "m"),
    "softmax backward": (lambda dy, y: aten._softmax_backward_data(dy, y, -1, y.dtype), "mp"),
    "rotary embedding": (rotary, "maa"),
    "cross-entropy": (lambda x, labels: F.cross_entropy(x.float(), labels), "ml"),
    "row sum": (lambda a, b: (a * b).sum(1), "mm"),
    "column sum": (lambda a, b: (a * b).sum(0), "mm"),
    "full sum": (lambda x: x.square().sum(), "m"),
    "broadcast": (lambda x, row, column: (x * row + column).relu(), "mrc"),
    "transposed": (lambda a, b: a * 2 + b, "mt"),
}


def make_inputs(letters: str, shape: tuple[int, int], device: str) -> list[Tensor]:
    rows, columns = shape
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, device=device, dtype=float_dtype(device))
    makers = {
        "m": lambda: normal(shape),
        "p": lambda: normal(shape).abs(),
        "t": lambda: normal(columns, rows).t(),
        "r": lambda: normal(columns),
        "c": lambda: normal(rows, 1),
        "s": lambda: normal(rows, 1).float(),
        "a": lambda: normal(rows, HEAD),
        "l": lambda: torch.randint(columns, (rows,), device=device),
    }
    return [makers[letter]() for letter in letters]


def timer(call: Callable[[], Any], device: str) -> Callable[[], float]:
    """On the GPU the calls are replayed from a CUDA graph, so that Python's time is left out."""
    call()
    if device == "cpu":
        return functools.partial(seconds, call, device, max(1, int(0.01 / seconds(call, device))))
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

    def prepare(self, name: str, size: str) -> None:
        function, letters = KERNELS[name]
        inputs = functools.partial(make_inputs, letters, SHAPES[self.device][size], self.device)
        runs = {
            backend: with_backend(function, backend, dynamic=False)
            for backend in ("eager", *contenders(self.device))
        }
        expected = function(*inputs())
        if self.device == "cuda":
            heat(functools.partial(runs["dvm"], *inputs()))
        for backend, run in runs.items():
            check(f"{name} with {backend}", run(*inputs()), expected, self.device)
        self.compiled[name, size] = runs
        if self.device == "cuda":
            del expected
            torch.cuda.empty_cache()

    def measure(self, name: str, size: str) -> Row:
        inputs = make_inputs(KERNELS[name][1], SHAPES[self.device][size], self.device)
        runs = self.compiled.pop((name, size))
        moved = sum(t.nbytes for t in [*inputs, *tree_leaves(runs["eager"](*inputs))])
        calls = {backend: functools.partial(run, *inputs) for backend, run in runs.items()}
        calls["copy"] = inputs[0].clone
        times = interleaved({key: timer(call, self.device) for key, call in calls.items()}, 9)
        copy_rate = 2 * inputs[0].nbytes / times.pop("copy")
        return {
            "kernel": name,
            "size": size,
            **{f"{backend} µs": time * 1e6 for backend, time in times.items()},
            **ratios(times),
            "share of copy bandwidth": moved / times["dvm"] / copy_rate,
        }


def run(device: str, names: Sequence[str], jobs: int, cache: Path) -> Iterator[Row]:
    cases = [(name, size) for name in names for size in SHAPES[device]]
    workers = [
        Worker(cache, "single_kernels", "Bench", device) for _ in range(min(jobs, len(cases)))
    ]

    def prepare(number: int) -> None:
        for case in cases[number :: len(workers)]:
            workers[number].call("prepare", *case)

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(prepare, range(len(workers))))
    for number, case in enumerate(cases):
        yield workers[number % len(workers)].call("measure", *case)
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(Worker.close, workers))
