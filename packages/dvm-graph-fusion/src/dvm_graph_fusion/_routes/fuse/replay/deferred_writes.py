"""Lets regions do a segment's writes to its inputs, such as those of a step to its cache.

An in-place op is a barrier to fusion. Here it becomes its functional form, and a copy at the very
end, which does nothing since the region has written straight into the input. That moves it past
other ops, so it is done only where none of them can raise an error that the user could catch.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ...._frontend import effects
from ...._frontend.description import Description
from ...._frontend.lowering import Lowering
from ...._ir.errors import DeclinedError
from ...._options import Options
from ...._targets import target_for
from .. import nodes
from .capturable import launches, never_waits
from .mutations import functional_form

aten = torch.ops.aten

_INDEXED = {
    aten.index_copy_.default: aten.index_copy.default,
    aten.index_put_.default: aten.index_put.default,
}


def defer_writes(graph: Graph, options: Options) -> None:
    writes = [n for n in graph.nodes if effects.writes(n.target) and "commit" not in n.meta]
    if not any(write.target in _INDEXED for write in writes) or options.max_regions is not None:
        return
    work = [node for node in graph.nodes if node.op == "call_function" and launches(node)]
    values = [node.meta.get("val") for node in graph.nodes]
    devices = {value.device for value in values if isinstance(value, Description) and value.shape}
    if not all(target_for(device).aborts_on_faults for device in devices):
        return
    if not all(node.target in _INDEXED or never_waits(node) for node in work):
        return

    position = {node: number for number, node in enumerate(graph.nodes)}
    lowering, end = Lowering(graph, options.deny), graph.output_node()
    forms = {write: _deferred_form(write, writes, position, lowering) for write in writes}
    if any(form is None and write.target in _INDEXED for write, form in forms.items()):
        return  # With a mask, it would wait for the device.
    copies = []
    for write, form in forms.items():
        if form is not None:
            target = write.all_input_nodes[0]
            for user in [user for user in target.users if position[user] > position[write]]:
                user.replace_input_with(target, write)
            write.target = form
            del write.meta["same"]
            # So that every reader of the old value comes before it.
            if not (write.users or form in _INDEXED.values()):
                end.prepend(write)
            copies.append((target, write))
    with graph.inserting_before(end):
        for target, write in copies:
            copy = nodes.add_node(graph, aten.copy_.default, (target, write))
            copy.meta.update(val=target.meta["val"], commit=True, is_idle=True)


def _deferred_form(
    write: Node, writes: list[Node], position: dict[Node, int], lowering: Lowering
) -> Any:
    """Its functional op, if it is the only write to a whole input, and a region can do it."""
    target, *operands = write.all_input_nodes
    aliases = [n for n in position if n.meta.get("memory") == target.meta.get("memory")]
    if target is not aliases[0] or target.op != "placeholder" or write.args.count(target) > 1:
        return None
    for alias in aliases[1:]:
        if position[alias] < position[write] or (alias in writes and alias is not write):
            return None
    # Any other write could change an operand before this one reads it.
    written = {n.meta.get("memory") for other in writes for n in effects.written_operands(other)}
    if write.target not in _INDEXED and any(n.meta.get("memory") in written for n in operands):
        return None
    if any(user.op == "output" for alias in aliases for user in alias.users):
        return None
    # A reader of the old rows could be placed after the write, and then all would be copied.
    if write.target in _INDEXED and min(target.users, key=position.__getitem__) is not write:
        return None
    in_place: Any = write.target
    write.meta["same"] = target  # It was a node of the graph that this one is copied from.
    form = _INDEXED.get(in_place) or functional_form(write)
    if form is None or form is nodes.draw:
        return None
    try:
        write.target = form
        lowering.support(write)
    except DeclinedError:
        return None
    finally:
        write.target = in_place
    return form
