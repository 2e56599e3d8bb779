"""Draws memory over a step."""

from pathlib import Path
from typing import Any

from .._measure.measurement import Measurement
from .._measure.units import format_bytes
from .errors import UsageError

_LAYERS = ("weights", "optimizer", "gradients", "activations")
_MAX_COLUMNS = 300


def draw(measurement: Measurement, title: str) -> Any:
    from matplotlib.figure import Figure

    # One op can be thinner than a pixel, so each column shows the fullest of several.
    timeline = measurement.timeline
    width = -(-len(timeline) // _MAX_COLUMNS)
    starts = range(0, len(timeline), width)
    columns = [max(timeline[start : start + width], key=lambda m: m.total) for start in starts]
    edges = [*starts, starts[-1] + width]
    layers = [[getattr(m, kind) / 2**30 for m in (*columns, columns[-1])] for kind in _LAYERS]

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.stackplot(edges, layers, labels=_LAYERS, step="post")
    axes.axhline(measurement.peak_bytes / 2**30, color="black", linestyle=":", label="peak")
    peak = format_bytes(measurement.peak_bytes)
    axes.set(title=f"{title}: peak {peak}", xlabel="op", ylabel="GiB", xmargin=0.01)
    figure.legend(loc="outside right upper", reverse=True)
    return figure


def plot(measurement: Measurement, title: str, path: Path) -> None:
    try:
        draw(measurement, title).savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write the plot to {path}: {error}") from error
