"""A result as JSON and as text."""

from dataclasses import asdict
from typing import Any

from .._measure.measurement import Measurement
from .._measure.units import format_bytes, format_flops
from .._shared.reporting import format_table
from .steps.running import Result

_SEARCHED = {"batch": "largest batch", "tokens": "longest context", "gpus": "fewest GPUs"}


def describe(result: Result, budget: int | None, search: str | None, depth: int) -> dict[str, Any]:
    job, model, measurement = result.job, result.model, result.measurement
    return {
        "architecture": model.architecture,
        "parameters": model.parameters,
        "trainable_parameters": model.trainable_parameters if job.mode == "train" else None,
        "dtype": _dtype_name(model.dtype),
        "quantization": model.quantization,
        "lora": job.lora,
        "autocast": job.autocast and _dtype_name(job.autocast),
        "like": job.like,
        "mode": job.mode,
        "batch": job.batch,
        "tokens": job.tokens,
        "new_tokens": job.new_tokens if job.mode == "generate" else None,
        "images": job.images,
        "optimizer": job.optimizer if job.mode == "train" else None,
        "checkpointing": job.checkpointing,
        "fsdp": job.fsdp,
        "tensor_parallel": job.tensor_parallel,
        "gpus": job.gpus,
        "fit_bytes": budget,
        "search": search,
        "flops": measurement.flops,
        "peak_bytes": measurement.peak_bytes,
        "at_peak": asdict(measurement.at_peak),
        "kv_cache_bytes": result.kv_cache_bytes,
        "communication": [asdict(collective) for collective in measurement.communication],
        "modules": {
            name: asdict(cost)
            for name, cost in measurement.by_module.items()
            if name and name.count(".") < depth
        },
        "assumptions": result.assumptions,
        "notes": result.notes,
    }


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _filled(facts: dict[str, Any], **templates: str) -> list[str]:
    return [template.format(facts[key]) for key, template in templates.items() if facts[key]]


def as_text(facts: dict[str, Any], measurement: Measurement, depth: int) -> str:
    weights = _filled(facts, dtype="{}", quantization="quantised as {}", lora="LoRA of rank {}")
    if facts["trainable_parameters"] not in (None, facts["parameters"]):
        weights.append(f"{facts['trainable_parameters']:,} trained")
    step = _filled(
        facts,
        mode="{}",
        batch="batch {}",
        tokens="{} tokens",
        images="{} images",
        new_tokens="{} new tokens",
        autocast="{} autocast",
        optimizer="optimizer {}",
        checkpointing="checkpointing",
        like="like {}",
    )
    rows = [
        ("parameters", f"{facts['parameters']:,} in {', '.join(weights)}"),
        ("step", ", ".join(step)),
    ]
    if facts["gpus"] > 1:
        layout = f"FSDP {facts['fsdp']} by tensor parallel {facts['tensor_parallel']}"
        rows.append(("GPUs", f"{facts['gpus']}: {layout}; the figures are one GPU's"))
    rows.append(("compute", format_flops(facts["flops"])))
    rows.append(("peak memory", format_bytes(facts["peak_bytes"])))
    if facts["kv_cache_bytes"] is not None:
        rows.append(("KV cache", f"{format_bytes(facts['kv_cache_bytes'])} at the last token"))
    rows += [("communication", str(collective)) for collective in measurement.communication]
    if search := facts["search"]:
        rows.append((_SEARCHED[search], f"{facts[search]} in {format_bytes(facts['fit_bytes'])}"))
    remarks = "\n".join(f"note: {text}" for text in (*facts["assumptions"], *facts["notes"]))
    summary = format_table(("model", facts["architecture"]), rows)
    modules = measurement.table(depth)
    return f"{summary}\n\nBy module, with memory at the peak:\n{modules}\n\n{remarks}".rstrip()
