"""Say what a transformers model computes and whether a step fits, with no weights and no GPU."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from .._device.imitation import DEVICES
from .._measure.units import parse_bytes
from . import output, steps
from .config import UsageError, build_model, read_settings

_HALF = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
_DTYPES = _HALF | {"float32": torch.float32, "fp32": torch.float32}
MAX_NEW_TOKENS = 2**16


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


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="torch-meta", description=__doc__)
    add, count = parser.add_argument, _count(steps.MAX_TOTAL_TOKENS)
    add("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    add("--mode", choices=("inference", "generate", "train"), default="inference")
    batch = parser.add_mutually_exclusive_group()
    batch.add_argument("--batch", type=count, help="default: 1")
    batch.add_argument(
        "--fit", type=_size, metavar="SIZE", help="find the largest batch, e.g. 80GiB"
    )
    add("--tokens", type=count, default=512, help="in each row (default: 512)")
    add("--new-tokens", type=_count(MAX_NEW_TOKENS), help="to generate (default: 16)")
    add("--dtype", choices=_DTYPES, help="of the weights (default: the config's, or float32)")
    add("--autocast", choices=_HALF, nargs="?", const="bfloat16", help="alone, it means bfloat16")
    add("--optimizer", choices=steps.OPTIMIZERS, help="for training (default: adamw)")
    add("--checkpointing", action="store_true", help="recompute each layer's activations")
    add("--attention", choices=("sdpa", "eager"), help="default: the model's own choice")
    add("--like", choices=DEVICES, default="cuda", help="the device to imitate (default: cuda)")
    add("--strict", action="store_true", help="fail instead of assuming unknown values")
    add("--depth", type=count, default=2, help="levels of modules to list (default: 2)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="draw memory over the step (.png, .svg, .pdf)")
    options = parser.parse_args(argv)
    for name, mode in (
        ("new_tokens", "generate"),
        ("optimizer", "train"),
        ("checkpointing", "train"),
    ):
        if getattr(options, name) and options.mode != mode:
            raise UsageError(f"--{name.replace('_', '-')} needs --mode {mode}")
    if (options.batch or 1) * options.tokens > steps.MAX_TOTAL_TOKENS:
        raise UsageError(f"--batch times --tokens is absurd: at most {steps.MAX_TOTAL_TOKENS}")
    if options.plot and not options.plot.parent.is_dir():
        raise UsageError(f"cannot write the plot: there is no folder {options.plot.parent}")
    return options


def _require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{module} is missing: install it, or torch-meta-patches[{extra}]")


def _run(options: argparse.Namespace) -> None:
    _require_extra("transformers", "transformers")
    if options.plot:
        _require_extra("matplotlib", "plot")
    settings = read_settings(options.model)
    from transformers.utils import logging

    logging.set_verbosity_error()
    model = build_model(settings, _DTYPES.get(options.dtype), options.attention)
    step = steps.Step(
        mode=options.mode,
        tokens=options.tokens,
        new_tokens=options.new_tokens or 16,
        autocast=_HALF.get(options.autocast),
        optimizer=options.optimizer or "adamw",
        checkpointing=options.checkpointing,
        like=options.like,
        strict=options.strict,
    )
    if options.fit is None:
        result = steps.run(model, step, options.batch or 1)
    else:
        result = steps.largest_batch(model, step, options.fit)
    facts = output.describe(model, step, result, options.fit, options.depth)
    if options.json:
        print(json.dumps(facts, indent=2))
    else:
        print(output.as_text(facts, result.measurement.table(options.depth)))
    if options.plot:
        output.plot(result, f"{facts['architecture']}, {step.mode}", options.plot)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parse(argv))
    except UsageError as error:
        print("torch-meta: error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    return 0
