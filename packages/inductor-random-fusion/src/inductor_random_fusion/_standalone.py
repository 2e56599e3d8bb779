"""The pass as a plain function, for a graph that ``torch.compile`` did not make."""

from typing import TYPE_CHECKING

from ._switch import current_options

if TYPE_CHECKING:
    import torch.fx


def replace_random_passes(gm: "torch.fx.GraphModule") -> int:
    """Rewrite a graph of ATen ops, such as ``make_fx`` gives, in place; count its random ops.

    The stream is that of the newest ``enable()``, or the eager stream if there is none.
    """
    from ._codegen import lowering  # noqa: F401 (lets Inductor compile the result)
    from ._rewriting.graph_pass import replace_random_ops

    count = replace_random_ops(gm.graph, current_options())
    gm.recompile()
    return count
