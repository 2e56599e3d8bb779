"""A result as JSON, as text and as a plot."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from .._measure.memory import KINDS
from .._measure.units import format_bytes, format_flops
from .._shared.reporting import format_table
from .config import UsageError
from .steps import Result, Step


def describe(
    model: Any, step: Step, result: Result, budget: int | None, depth: int
) -> dict[str, Any]:
    measurement = result.measurement
    return {
        "architecture": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "dtype": _dtype_name(model.dtype),
        "autocast": step.autocast and _dtype_name(step.autocast),
        "like": step.like,
        "mode": step.mode,
        "batch": result.batch,
        "tokens": step.tokens,
        "new_tokens": step.new_tokens if step.mode == "generate" else None,
        "optimizer": step.optimizer if step.mode == "train" else None,
        "checkpointing": step.checkpointing,
        "fit_bytes": budget,
        "flops": measurement.flops,
        "peak_bytes": measurement.peak_bytes,
        "at_peak": asdict(measurement.at_peak),
        "modules": {
            name: asdict(cost)
            for name, cost in measurement.by_module.items()
            if name and name.count(".") < depth
        },
        "assumptions": [f"{entry.subject}: {entry.detail}" for entry in result.assumptions],
        "notes": _notes(model, step),
    }


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _notes(model: Any, step: Step) -> list[str]:
    notes = []
    if getattr(model.config, "quantization_config", None):
        notes.append(f"quantization_config is ignored: weights are {_dtype_name(model.dtype)}")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = step.tokens + (step.new_tokens if step.mode == "generate" else 0)
    if isinstance(positions, int) and 0 < positions < length:
        notes.append(f"{length} tokens exceed the model's {positions} positions")
    return notes


def as_text(facts: dict[str, Any], module_table: str) -> str:
    step = [facts["mode"], f"batch {facts['batch']}", f"{facts['tokens']} tokens"]
    step += [f"{facts['new_tokens']} new tokens"] if facts["new_tokens"] else []
    step += [f"{facts['autocast']} autocast"] if facts["autocast"] else []
    step += [f"optimizer {facts['optimizer']}"] if facts["optimizer"] else []
    step += ["checkpointing"] if facts["checkpointing"] else []
    rows = [
        ("parameters", f"{facts['parameters']:,} in {facts['dtype']}"),
        ("step", ", ".join([*step, f"like {facts['like']}"])),
        ("compute", format_flops(facts["flops"])),
        ("peak memory", format_bytes(facts["peak_bytes"])),
    ]
    if facts["fit_bytes"] is not None:
        rows.append(("largest batch", f"{facts['batch']} in {format_bytes(facts['fit_bytes'])}"))
    remarks = "\n".join(f"note: {text}" for text in (*facts["assumptions"], *facts["notes"]))
    summary = format_table(("model", facts["architecture"]), rows)
    return f"{summary}\n\nBy module, with memory at the peak:\n{module_table}\n\n{remarks}".rstrip()


def plot(result: Result, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    timeline = result.measurement.timeline
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    kinds = sorted(KINDS, key=("weights", "optimizer", "gradients", "activations").index)
    layers = [[getattr(memory, kind) / 2**30 for memory in timeline] for kind in kinds]
    axes.stackplot(range(len(timeline)), layers, labels=kinds, step="post")
    peak = format_bytes(result.measurement.peak_bytes)
    axes.set(title=f"{title}: peak {peak}", xlabel="op", ylabel="GiB", xmargin=0)
    figure.legend(loc="outside right upper", reverse=True)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write the plot to {path}: {error}") from error
