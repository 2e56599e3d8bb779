"""One model, run one way in a process of its own."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import models
import torch
from fusing import load, padding_mask, replays, settle
from harness import INTERPRETER, Row, check, distance, peak_bytes, release, with_backend
from timing import interleaved, seconds

import dvm_graph_fusion as dvm

BLOCKS = ("LlamaDecoderLayer", "GPT2Block", "BertLayer", "ViTLayer", "ResNetBasicLayer")
FIRST_CALLS = 5
DECODE_STEPS = 16


def regional(model: torch.nn.Module) -> torch.nn.Module:
    blocks = [module for module in model.modules() if type(module).__name__ in BLOCKS]
    assert blocks, f"{type(model).__name__} has none of {BLOCKS}"
    for block in blocks:
        block.compile()
    return model


def wrapped(model: torch.nn.Module, way: str) -> Any:
    if way == "fuse":
        return dvm.fuse(model)
    return regional(model) if way == "regional" else with_backend(model, way)


def arguments(name: str, x: torch.Tensor, task: str) -> dict[str, Any]:
    """Training has labels, and its text is padded."""
    training = task == "training"
    is_text, is_decoder = not x.is_floating_point(), name in ("Llama", "GPT-2")
    inputs: dict[str, Any] = {"input_ids" if is_text else "pixel_values": x}
    if is_text:
        inputs["use_cache"] = task == "decode"
    if training and is_text:
        inputs["attention_mask"] = padding_mask(x)
    if training and is_decoder:
        inputs["labels"] = x.masked_fill(inputs["attention_mask"] == 0, -100)
    elif training:
        inputs["labels"] = torch.randint(models.CLASSES, x.shape[:1], device=x.device)
    return inputs


@torch.no_grad()
def decode(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    """The last logits of a prompt and some tokens, with a cache that grows."""
    output = model(prompt, use_cache=True)
    for token in prompt[:, :DECODE_STEPS].split(1, dim=1):
        output = model(token, use_cache=True, past_key_values=output.past_key_values)
    return output.logits


def step(model: Any, inputs: Mapping[str, Any], parameters: Sequence[torch.Tensor]) -> Any:
    """The logits; or, given labels, the loss and the gradients."""
    if inputs.get("use_cache"):
        return decode(model, inputs["input_ids"])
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
        self.inputs = arguments(self.name, x[:1, :128].clone() if "1x128" in case else x, task)
        self.release()

    def step(self, way: str) -> Any:
        return step(self.models[way], self.inputs, self.parameters)

    def warm_up(self) -> None:
        """Loads the libraries that eager needs too."""
        self.step("eager")
        self.release()

    def eager_call(self) -> float:
        self.step("eager")
        elapsed = interleaved({"eager": lambda: self.time_step("eager", 1)}, 3)["eager"]
        self.release()
        return elapsed

    def first_calls(self, calls: int = FIRST_CALLS) -> list[float]:
        """The time of wrapping the model, and then that of each call."""

        def wrap() -> None:
            self.models[self.way] = wrapped(self.models[self.way], self.way)

        times = [seconds(wrap, self.device), *(self.time_step(self.way, 1) for _ in range(calls))]
        self.release()
        return times

    def settle(self) -> None:
        if self.way == "dvm" and self.device == "cuda":
            self.models[INTERPRETER] = with_backend(self.models["eager"], INTERPRETER)
            self.step(INTERPRETER)
        settle(functools.partial(self.step, self.way), self.device)
        self.release()

    def time_step(self, way: str, repeats: int) -> float:
        return seconds(functools.partial(self.step, way), self.device, repeats)

    def peak_bytes(self) -> int:
        return peak_bytes(functools.partial(self.step, self.way), self.device, self.parameters)

    def check(self, checked: str) -> Row:
        # A ReLU's input that rounds across zero changes all the gradients before it, in eager too.
        has_kinks = self.training and self.name == "ResNet"
        noise = self.rounding() if self.device == "cuda" or has_kinks else None
        results = []
        for way in (checked, "eager"):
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
