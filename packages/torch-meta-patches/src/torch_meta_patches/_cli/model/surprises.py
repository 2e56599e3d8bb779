"""Notes on where the step differs from what the options, or a loaded checkpoint, would suggest."""

from collections.abc import Iterator
from typing import Any

import torch

from ..._measure.units import format_bytes
from ..job import Job
from .config_file import Settings
from .structure import parameters_named

_NEGLIGIBLE_SHARE = 0.01


def surprises(settings: Settings, model: Any, job: Job) -> Iterator[str]:
    recomputes = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if recomputes and job.mode == "train" and not job.checkpointing:
        yield "the config's gradient_checkpointing is on, so activations are recomputed"
    for key in ("num_beams", "num_return_sequences") if job.mode == "generate" else ():
        if isinstance(count := settings.get(key), int) and count > 1:
            yield (
                f"generation is greedy, with one sequence a row: for the config's {key} of "
                f"{count}, multiply --batch by {count}"
            )
    yield from _weights_loaded_in_fp32(model)


def _weights_loaded_in_fp32(model: Any) -> Iterator[str]:
    names = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if model.dtype == torch.float16:
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    extra = sum(max(4 * p.numel() - p.nbytes, 0) for p in parameters_named(model, names))
    if extra > _NEGLIGIBLE_SHARE * sum(parameter.nbytes for parameter in model.parameters()):
        yield (
            f"from_pretrained() loads {', '.join(sorted(names))} in float32, which adds "
            f"{format_bytes(extra)} to the whole model's weights; that is not counted"
        )
