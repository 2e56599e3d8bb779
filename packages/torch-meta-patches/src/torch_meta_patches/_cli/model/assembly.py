"""Puts the model of a job together: weights, adapters and shards."""

from dataclasses import dataclass
from typing import Any

import torch

from ..errors import UsageError
from ..job import Job
from ..quantization import schemes, weights
from ..quantization.formats import Format
from . import fsdp, lora
from .config_file import Settings
from .instantiation import build_model
from .structure import expert_matrices


@dataclass(frozen=True)
class Description:
    """The whole model, as it was before it was packed and sharded."""

    architecture: str
    parameters: int
    trainable_parameters: int
    dtype: torch.dtype
    quantization: str | None


def quantization_configs(settings: Settings, job: Job, notes: list[str]) -> dict[Any, Any]:
    if job.quantize == "none":
        return {}
    configs = (
        {(): schemes.PRESETS[job.quantize]} if job.quantize else schemes.find_configs(settings)
    )
    if not configs or job.mode != "train" or job.lora:
        return configs
    if job.quantize:
        raise UsageError("quantised weights cannot be trained: add --lora RANK")
    notes.append("quantised weights cannot be trained, so these are not; --lora keeps them so")
    return {}


def build(settings: Settings, job: Job, notes: list[str]) -> Any:
    # A quantised checkpoint keeps its other weights in 16 bits, even if its config is silent.
    is_quantized = job.quantize != "none" and (job.quantize or schemes.find_configs(settings))
    return build_model(settings, job, torch.bfloat16 if is_quantized else torch.float32, notes)


def adapt(model: Any, settings: Settings, job: Job, mesh: Any, notes: list[str]) -> Description:
    """The order matters: a weight is split before it is packed, and packed before it is sharded."""
    architecture, dtype = type(model).__name__, model.dtype
    if job.tensor_parallel > 1:
        from . import tensor_parallel  # Importing DTensor takes a second.

        tensor_parallel.replace_transposed_linears(model)
    names: list[str] = []
    formats: dict[weights.Weight, Format] = {}
    for path, config in quantization_configs(settings, job, notes).items():
        scheme = schemes.read_scheme(config, dtype)
        if chosen := weights.choose_formats(model, scheme, path, notes):
            names.append(scheme.name)
            formats |= chosen
    if formats:
        packed = sum(getattr(weight.module, weight.name).numel() for weight in formats)
        share = packed / sum(parameter.numel() for parameter in model.parameters())
        notes.append(f"{share:.1%} of the parameters are quantised")
    if job.lora:
        # peft adapts stacked experts by adding to their weights, which must be whole and unpacked.
        has_experts = any(map(expert_matrices, model.modules()))
        spare_experts = has_experts and (bool(formats) or job.tensor_parallel > 1)
        lora.add_adapters(model, job.lora, spare_experts)
        if spare_experts:
            notes.append("stacked experts get no adapters when they are quantised or split")
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(
        parameter.numel() for parameter in model.parameters() if parameter.requires_grad
    )
    if job.tensor_parallel > 1:
        tensor_parallel.split(model, mesh["tensor_parallel"], notes)
    for weight, format in formats.items():
        weights.pack(weight, format)
    if formats:
        notes.append("a quantised matrix is taken to be unpacked for each product, and then freed")
    if job.fsdp > 1:
        fsdp.shard(model, mesh["fsdp"])
    return Description(architecture, total, trainable, dtype, " and ".join(names) or None)
