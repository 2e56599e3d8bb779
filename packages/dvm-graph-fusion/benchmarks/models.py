"""Whole models: the first call with empty and with warm caches, the step, and peak memory."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from harness import (
    INTERPRETER,
    Row,
    Worker,
    check,
    float_dtype,
    heat,
    interleaved,
    peak_bytes,
    ratios,
    release,
    seconds,
    with_backend,
)

MODELS = ("Llama", "GPT-2", "BERT", "ViT", "ResNet")
CASES = (
    *(f"{model} {task}" for model in MODELS for task in ("inference", "training")),
    "Llama decode",
)
COMPILERS = ("aot_eager", "inductor", "dvm")
DECODE_STEPS = 16
CLASSES = 100


def build(
    name: str, task: str, device: str, head: bool = False
) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model with random weights, and its input. Those for the CPU are smaller.

    With its ``head``, it predicts words or classes, and the large Llama is Llama 3.2 1B.
    """
    import transformers as hf

    large = device == "cuda"
    if name == "Llama":
        width, inner, layers, heads, groups = (
            (2048, 8192 if head else 5632, 16, 32, 8) if large else (576, 1536, 8, 9, 3)
        )
        config: Any = hf.LlamaConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=groups,
            vocab_size=128256 if large and head else 32000,
            tie_word_embeddings=head,
        )
        shape = {"inference": (8, 1024), "training": (2, 1024), "decode": (1, 128)}[task]
        small = (1, 32) if task == "decode" else (2, 128)
        model = hf.LlamaForCausalLM(config) if head else hf.LlamaModel(config)
        return model, torch.randint(1000, shape if large else small)
    layers = 12 if large else 4
    if name == "GPT-2":
        config = hf.GPT2Config(n_layer=layers)
        model = hf.GPT2LMHeadModel(config) if head else hf.GPT2Model(config)
        return model, torch.randint(1000, (8, 1024) if large else (2, 128))
    if name == "BERT":
        config = hf.BertConfig(num_hidden_layers=layers, num_labels=CLASSES)
        bare = functools.partial(hf.BertModel, add_pooling_layer=False)
        model = hf.BertForSequenceClassification(config) if head else bare(config)
        return model, torch.randint(1000, (32, 512) if large else (4, 128))
    images = torch.randn(64 if large else 2, 3, 224, 224, dtype=float_dtype(device))
    if name == "ViT":
        config = hf.ViTConfig(num_hidden_layers=layers, num_labels=CLASSES)
        bare = functools.partial(hf.ViTModel, add_pooling_layer=False)
        return hf.ViTForImageClassification(config) if head else bare(config), images
    widths = [64, 128, 256, 512]
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=CLASSES
    )
    return hf.ResNetForImageClassification(config) if head else hf.ResNetModel(config), images


class Bench:
    """Dropout is off, so that outputs can be checked; batch norm trains in a training step."""

    def __init__(self, case: str, backend: str, device: str) -> None:
        name, self.task = case.split()
        self.case, self.backend, self.device = case, backend, device
        torch.manual_seed(0)
        with torch.device(device):
            model, self.input = build(name, self.task, device)
        self.model = model.to(float_dtype(device)).train(case == "ResNet training")
        self.options = {"use_cache": self.task == "decode"} if name in ("Llama", "GPT-2") else {}
        self.forwards = {name: with_backend(self.forward, name) for name in ("eager", backend)}

    def forward(self, x: torch.Tensor, **cache: Any) -> Any:
        output = self.model(x, **self.options, **cache)
        return output if self.task == "decode" else output.last_hidden_state

    def step(self, backend: str) -> Any:
        forward = self.forwards[backend]
        if self.task == "training":
            output = forward(self.input)
            weights = torch.arange(output.numel(), device=self.device).view_as(output) % 7 - 3
            parameters = list(self.model.parameters())
            return output.detach(), torch.autograd.grad(output, parameters, weights.to(output))
        with torch.no_grad():
            if self.task == "inference":
                return forward(self.input)
            output = forward(self.input)
            for token in self.input[:, :DECODE_STEPS].split(1, dim=1):
                output = forward(token, past_key_values=output.past_key_values)
            return output.last_hidden_state

    def warm_up(self) -> None:
        """Loads the libraries that eager needs too, so that a first call times compiling alone."""
        self.step("eager")
        self.release()

    def first_call(self) -> float:
        elapsed = seconds(functools.partial(self.step, self.backend), self.device)
        self.release()
        return elapsed

    def heat(self) -> None:
        self.forwards[INTERPRETER] = with_backend(self.forward, INTERPRETER)
        self.step(INTERPRETER)
        heat(functools.partial(self.step, "dvm"))
        self.release()

    def check(self, backend: str) -> float:
        actual, expected = self.step(backend), self.step("eager")
        if self.device == "cpu":
            return check(f"{self.case} with {backend}", actual, expected, self.device)
        # In bfloat16, eager itself is too far from the truth to be the yardstick.
        kept = self.input
        self.model.float()
        self.input = kept.float() if kept.is_floating_point() else kept
        truth = self.step("eager")
        self.model.bfloat16()
        self.input = kept
        return check(f"{self.case} with {backend}", actual, expected, self.device, truth)

    def time_step(self, backend: str) -> float:
        return seconds(
            functools.partial(self.step, backend), self.device, 3 if self.device == "cuda" else 1
        )

    def peak_bytes(self) -> int:
        step = functools.partial(self.step, self.backend)
        return peak_bytes(step, self.device, self.model.parameters())

    def release(self) -> None:
        release(self.device)


def run(device: str, cases: Sequence[str], jobs: int, cache: Path) -> Iterator[Row]:
    """``jobs`` cases compile at the same time; steps are always timed alone."""
    with ThreadPoolExecutor(8 * jobs) as pool:

        def each(function: Callable[[Any], Any], keys: Any, at_once: bool = jobs > 1) -> Any:
            return dict(zip(keys, (pool.map if at_once else map)(function, keys), strict=True))

        def first_calls(batch: Sequence[str], backends: Sequence[str]) -> tuple[Any, Any]:
            workers = {
                key: Worker(
                    cache / "-".join(key).replace(" ", "-"), "models", "Bench", *key, device
                )
                for key in itertools.product(batch, backends)
            }
            each(lambda key: workers[key].call("warm_up"), workers, at_once=True)
            return workers, each(lambda key: workers[key].call("first_call"), workers)

        for start in range(0, len(cases), jobs):
            batch = cases[start : start + jobs]
            workers, cold = first_calls(batch, COMPILERS)
            if device == "cuda":
                list(pool.map(lambda w: w.call("heat"), [workers[case, "dvm"] for case in batch]))
            rows = [
                _measure(case, {b: workers[case, b] for b in COMPILERS}, device) for case in batch
            ]
            list(pool.map(Worker.close, workers.values()))
            workers, warm = first_calls(batch, COMPILERS[1:])
            list(pool.map(Worker.close, workers.values()))
            for case, row in zip(batch, rows, strict=True):
                row |= {f"{backend} first s": cold[case, backend] for backend in COMPILERS}
                row["times sooner"] = cold[case, "inductor"] / cold[case, "dvm"]
                yield row | {f"{backend} warm s": warm[case, backend] for backend in COMPILERS[1:]}


def _measure(case: str, workers: dict[str, Worker], device: str) -> Row:
    owners = {"eager": workers["aot_eager"], **workers}
    if device == "cuda":
        owners[INTERPRETER] = workers["dvm"]
    for backend in owners.keys() & {"dvm", INTERPRETER}:
        workers["dvm"].call("check", backend)
    workers["dvm"].call("release")
    timers = {name: functools.partial(w.call, "time_step", name) for name, w in owners.items()}
    times = interleaved(timers, 7)
    peaks = {backend: workers[backend].call("peak_bytes") for backend in COMPILERS[1:]}
    for worker in workers.values():
        worker.call("release")
    return {
        "model": case,
        **{f"{backend} ms": time * 1e3 for backend, time in times.items()},
        **ratios(times),
        "memory vs Inductor": peaks["dvm"] / peaks["inductor"],
    }
