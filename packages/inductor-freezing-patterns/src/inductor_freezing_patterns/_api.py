"""The switch, and the pipeline as a plain function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from ._graph.frozen_graph import FrozenGraph
from ._hooks.switch import SWITCH
from ._options import LEDGER, Options
from ._passes.pipeline import prepare_graph, run_pipeline
from ._shared import reporting
from ._shared.life_cycle import Handle, parse_options
from ._weights.store import STORE


@dataclass(frozen=True, repr=False)
class Report(reporting.Report):
    bytes_held: int
    """The memory that all frozen graphs' constants take now, beyond the models' own tensors."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nconstants held: {self.bytes_held:,} bytes"


def enable(**options: bool | None) -> Handle:
    """Freeze the inference graphs of later compiles, and simplify attention in all of them.

    Each option names a rewrite: ``False`` turns it off, ``True`` applies it wherever it is right,
    and ``None``, the default, applies it where it was measured to pay. ``share_weights=True``
    makes merged parameters views of their merged weight. The result is a context manager, and calls
    nest.
    """
    return SWITCH.enable(parse_options(Options, options))


def disable() -> None:
    """Undo every ``enable()``. Graphs that are already compiled keep following their weights."""
    SWITCH.disable()


def is_enabled() -> bool:
    return SWITCH.is_enabled()


def report() -> Report:
    """The rewrites that fired in this process, and those that were declined, with the reason."""
    return Report(**vars(LEDGER.report()), bytes_held=STORE.bytes_held())


def freezing_passes(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Run the pipeline on ``gm``, in place, with the options of ``enable()`` or the defaults.

    ``gm`` is a functional ATen graph, decomposed as Inductor does, whose weights are ``get_attr``
    nodes. They are read once: only graphs made by ``torch.compile`` follow later changes.
    """
    prepare_graph(gm, example_inputs)
    run_pipeline(FrozenGraph(gm, example_inputs, SWITCH.options or Options()))
