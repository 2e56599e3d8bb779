"""The command line."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from .._device.imitation import DEVICES
from .._measure.units import parse_bytes
from .errors import UsageError
from .job import MAX_GPUS, MAX_TOTAL_TOKENS, Job
from .quantization.schemes import PRESETS
from .steps.running import OPTIMIZERS

DESCRIPTION = "Say what a model computes and whether a step fits, with no weights and no GPU."
MAX_NEW_TOKENS = 2**20
_HALF = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
_DTYPES = _HALF | {"float32": torch.float32, "fp32": torch.float32}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or len(text) > 30 or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {most}")
        return int(text)

    return parse


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parser() -> _Parser:
    parser = _Parser(prog="torch-meta", description=DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    count, gpus = _count(MAX_TOTAL_TOKENS), _count(MAX_GPUS)

    add = parser.add_argument_group("the step").add_argument
    add("--mode", choices=("inference", "generate", "train"), default="inference")
    add("--batch", type=count, help="rows on each GPU (default: 1)")
    add("--tokens", type=count, help="in each row (default: 512, or the model's limit)")
    add("--new-tokens", type=_count(MAX_NEW_TOKENS), help="to generate (default: 16)")
    add("--images", type=_count(1024), help="in each row of a vision-language model")
    add("--image-size", type=_count(2**15), metavar="PIXELS", help="default: the config's")
    add("--frames", type=_count(2**15), help="of a video diffusion model's latent")
    add("--autocast", choices=_HALF, nargs="?", const="bfloat16", help="alone, it means bfloat16")
    add("--optimizer", choices=OPTIMIZERS, help="for training (default: adamw)")
    add("--checkpointing", action="store_true", help="recompute each layer's activations")

    add = parser.add_argument_group("the model").add_argument
    add("--dtype", choices=_DTYPES, help="of the weights (default: the config's, or float32)")
    add("--quantize", choices=(*PRESETS, "none"), help="default: as the config says")
    add("--lora", type=_count(2**16), metavar="RANK", help="add adapters to every linear layer")
    add("--attention", choices=("sdpa", "eager"), help="default: the model's own choice")

    add = parser.add_argument_group("the GPUs").add_argument
    add("--fsdp", type=gpus, metavar="N", help="shard the weights over N GPUs")
    add("--tensor-parallel", type=gpus, metavar="N", help="split each layer over N GPUs")
    add("--fit", type=_size, metavar="SIZE", help="search for what fits one GPU of, say, 80GiB")
    add("--search", choices=("batch", "tokens", "gpus"), help="what --fit varies (default: batch)")
    add("--like", choices=DEVICES, default="cuda", help="the device to imitate (default: cuda)")

    add = parser.add_argument_group("the answer").add_argument
    add("--strict", action="store_true", help="fail instead of assuming unknown values")
    add("--depth", type=count, default=2, help="levels of modules to list (default: 2)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="draw memory over the step (.png, .svg, .pdf)")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    options = _parser().parse_args(argv)
    for name, mode in (
        ("new_tokens", "generate"),
        ("optimizer", "train"),
        ("checkpointing", "train"),
    ):
        if getattr(options, name) and options.mode != mode:
            raise UsageError(f"--{name.replace('_', '-')} needs --mode {mode}")
    if options.fit is not None:
        options.search = options.search or "batch"
    elif options.search:
        raise UsageError("--search needs --fit SIZE")
    if options.search in ("batch", "tokens") and getattr(options, options.search):
        raise UsageError(
            f"--fit searches for --{options.search}: leave that out, or choose another --search"
        )
    if options.search == "gpus" and options.fsdp and options.tensor_parallel:
        raise UsageError("--search gpus varies --fsdp or --tensor-parallel: leave one of them out")
    if (options.batch or 1) * (options.tokens or 1) > MAX_TOTAL_TOKENS:
        raise UsageError(f"--batch times --tokens is absurd: at most {MAX_TOTAL_TOKENS}")
    if (options.fsdp or 1) * (options.tensor_parallel or 1) > MAX_GPUS:
        raise UsageError(f"--fsdp times --tensor-parallel is absurd: at most {MAX_GPUS}")
    if options.plot and not options.plot.parent.is_dir():
        raise UsageError(f"cannot write the plot: there is no folder {options.plot.parent}")
    return options


def job_of(options: argparse.Namespace) -> Job:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Job)}
    given |= {name: _DTYPES.get(given[name]) for name in ("dtype", "autocast")}
    return Job(**{name: value for name, value in given.items() if value is not None})
