"""Whole models under ``fuse``, beside eager and the compilers: the wait, the step and memory."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import models
import torch
from fusing import load, padding_mask, replays, settle
from harness import (
    Row,
    Worker,
    attempt,
    check,
    distance,
    interleaved,
    peak_bytes,
    release,
    seconds,
    started,
)

import dvm_graph_fusion as dvm

CASES = (
    *(f"{model} inference" for model in models.MODELS),
    "BERT 1x128 inference",
    *(f"{model} training" for model in models.MODELS),
)
PEERS = {"inductor": "Inductor", "regional": "regional"}
BLOCKS = ("LlamaDecoderLayer", "GPT2Block", "BertLayer", "ViTLayer", "ResNetBasicLayer")
FIRST_CALLS = 5


def regional(model: torch.nn.Module) -> torch.nn.Module:
    blocks = [module for module in model.modules() if type(module).__name__ in BLOCKS]
    assert blocks, f"{type(model).__name__} has none of {BLOCKS}"
    for block in blocks:
        block.compile()
    return model


def arguments(name: str, x: torch.Tensor, training: bool) -> dict[str, Any]:
    """Training has labels, and its text is padded."""
    is_text, is_decoder = not x.is_floating_point(), name in ("Llama", "GPT-2")
    inputs: dict[str, Any] = {"input_ids" if is_text else "pixel_values": x}
    if is_text:
        inputs["use_cache"] = False
    if training and is_text:
        inputs["attention_mask"] = padding_mask(x)
    if training and is_decoder:
        inputs["labels"] = x.masked_fill(inputs["attention_mask"] == 0, -100)
    elif training:
        inputs["labels"] = torch.randint(models.CLASSES, x.shape[:1], device=x.device)
    return inputs


def step(model: Any, inputs: Mapping[str, Any], parameters: Sequence[torch.Tensor]) -> Any:
    """The logits; or, given labels, the loss and the gradients."""
    if "labels" not in inputs:
        with torch.no_grad():
            return model(**inputs).logits
    loss = model(**inputs).loss
    loss.backward()
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return loss.detach(), gradients


class Bench:
    def __init__(self, case: str, way: str, device: str) -> None:
        self.name, *_, task = case.split()
        self.case, self.way, self.device, self.training = case, way, device, task == "training"
        model, eager, x = load(self.name, task, device)
        self.models = {way: model, "eager": eager}
        self.parameters = list(model.parameters())
        self.inputs = arguments(
            self.name, x[:1, :128].clone() if "1x128" in case else x, self.training
        )
        self.release()

    def step(self, way: str) -> Any:
        return step(self.models[way], self.inputs, self.parameters)

    def warm_up(self) -> None:
        """Loads the libraries that eager needs too."""
        self.step("eager")
        self.release()

    def eager_calls(self) -> float:
        self.step("eager")
        return FIRST_CALLS * interleaved({"eager": lambda: self.time_step("eager", 1)}, 3)["eager"]

    def first_calls(self) -> float:
        def start() -> None:
            wrap: Any = {"fuse": dvm.fuse, "inductor": torch.compile, "regional": regional}
            self.models[self.way] = wrap[self.way](self.models[self.way])

        elapsed = seconds(start, self.device)
        elapsed += sum(self.time_step(self.way, 1) for _ in range(FIRST_CALLS))
        self.release()
        return elapsed

    def settle(self) -> None:
        settle(functools.partial(self.step, self.way), self.device)
        self.release()

    def time_step(self, way: str, repeats: int) -> float:
        return seconds(functools.partial(self.step, way), self.device, repeats)

    def peak_bytes(self) -> int:
        return peak_bytes(functools.partial(self.step, self.way), self.device, self.parameters)

    def check(self) -> Row:
        # A ReLU's input that rounds across zero changes all the gradients before it, in eager too.
        has_kinks = self.training and self.name == "ResNet"
        noise = self.rounding() if self.device == "cuda" or has_kinks else None
        results = []
        for way in (self.way, "eager"):
            torch.manual_seed(1)  # so that dropout draws the same masks
            results.append(self.step(way))
        actual, expected = results
        if self.training:
            (loss, actual), (eager_loss, expected) = results
            check(f"the loss of {self.case}", loss, eager_loss, self.device)
        return {"error": check(self.case, actual, expected, self.device, noise=noise)}

    def rounding(self) -> float:
        """How far eager is from a wider float. Dropout is off, as its masks depend on the dtype."""
        wide = torch.float32 if self.device == "cuda" else torch.float64
        model = copy.deepcopy(self.models["eager"]).train(self.training and self.name == "ResNet")
        rounded = step(model, self.inputs, list(model.parameters()))
        inputs = {k: v.to(wide) if k == "pixel_values" else v for k, v in self.inputs.items()}
        precise = step(model.to(wide), inputs, list(model.parameters()))
        return distance(rounded[1], precise[1]) if self.training else distance(rounded, precise)

    def replays(self) -> Row:
        return replays(self.case)

    def release(self) -> None:
        release(self.device)


def run(
    device: str, cases: Sequence[str], jobs: int, cache: Path, peers: Sequence[str]
) -> Iterator[Row]:
    """The peers of ``jobs`` cases compile at the same time. All else is timed alone."""
    for start in range(0, len(cases), jobs):
        batch = cases[start : start + jobs]
        keys = [(case, way) for way in ("fuse", *peers) for case in batch]
        with started(cache, "fuse_models", keys, device) as workers:
            first = _first_calls(workers, jobs)
            for case in batch:
                ways = {way: workers[case, way] for way in ("fuse", *peers) if (case, way) in first}
                times = {way: first[case, way] for way in ("eager", *ways) if (case, way) in first}
                if "fuse" in ways and (row := attempt(case, _measure, case, ways, times, device)):
                    yield row


def _first_calls(workers: Mapping[Any, Worker], jobs: int) -> dict[Any, float]:
    """The time of each worker's first calls and of as many eager ones, unless it fails."""
    first: dict[Any, float] = {}
    alive = dict(workers)

    def ask(key: Any, method: str) -> Any:
        if key not in alive:
            return None
        if answer := attempt(" with ".join(key), lambda: [alive[key].call(method)]):
            return answer[0]
        return alive.pop(key).close()  # which frees its memory

    with ThreadPoolExecutor(jobs) as pool:  # Memory does not allow all the eager steps at once.
        list(pool.map(lambda key: ask(key, "warm_up"), workers))
    ours = [key for key in alive if key[1] == "fuse"]
    for key in ours:
        first[key[0], "eager"] = ask(key, "eager_calls")
        first[key] = ask(key, "first_calls")
        workers[key].pause()
    # fuse's builds go on as the quicker peers finish.
    with ThreadPoolExecutor(2 * jobs if jobs > 1 else 1) as pool:
        peers = [key for key in alive if key not in ours]
        compiled = pool.map(lambda key: ask(key, "first_calls"), peers)
        list(pool.map(lambda key: ask(key, "settle"), ours))
        first.update(zip(peers, compiled, strict=True))
    return {key: time for key, time in first.items() if key in alive or key[1] == "eager"}


def _measure(
    case: str, workers: Mapping[str, Worker], first: Mapping[str, float], device: str
) -> Row:
    ours = workers["fuse"]
    repeats = 8 if device == "cuda" else 1  # so that the host runs ahead, as it does in a loop
    timers = {
        way: functools.partial(worker.call, "time_step", way, repeats)
        for way, worker in {"eager": ours, **workers}.items()
    }
    times = interleaved(timers, 5 if device == "cuda" else 15)
    peaks = {way: worker.call("peak_bytes") for way, worker in workers.items()}
    for worker in workers.values():
        worker.call("release")
    waits = {way: first[way] - first["eager"] for way in workers}
    row: Row = {"model": case}
    row |= {f"{way} wait s": wait for way, wait in waits.items()}
    row |= {f"{way} ms": time * 1e3 for way, time in times.items()}
    row |= {f"{way} GiB": peak / 2**30 for way, peak in peaks.items()}
    row["speed vs eager"] = times["eager"] / times["fuse"]
    # A wait of less than an eager step is noise, and may be negative.
    waits = {way: max(wait, times["eager"]) for way, wait in waits.items()}
    for way in filter(workers.__contains__, PEERS):
        row[f"sooner than {PEERS[way]}"] = waits[way] / waits["fuse"]
        row[f"speed vs {PEERS[way]}"] = times[way] / times["fuse"]
    if "inductor" in workers:
        row["memory vs Inductor"] = peaks["fuse"] / peaks["inductor"]
    row |= ours.call("replays")
    row |= attempt(f"the check of {case}", ours.call, "check") or {"error": "FAILED"}
    attempt(case, ours.call, "release")
    return row
