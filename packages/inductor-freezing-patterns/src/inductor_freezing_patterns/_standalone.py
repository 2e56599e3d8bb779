"""The pipeline as a plain function, for a graph that ``torch.compile`` did not make."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from ._graph.frozen_graph import FrozenGraph
from ._passes.pipeline import prepare_graph, run_pipeline
from ._switch import current_options


def freezing_passes(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Run the pipeline on ``gm``, in place, with the options of ``enable()`` or the defaults.

    ``gm`` is a functional ATen graph, decomposed as Inductor does, whose weights are ``get_attr``
    nodes. They are read once: only graphs made by ``torch.compile`` follow later changes.
    """
    prepare_graph(gm, example_inputs)
    run_pipeline(FrozenGraph(gm, example_inputs, current_options()))
