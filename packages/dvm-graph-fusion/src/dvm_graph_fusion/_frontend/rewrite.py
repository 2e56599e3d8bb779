"""Replaces the fusible parts of an FX graph with calls of regions."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph, Node

from .._ir.errors import DeclinedError
from .._ir.program import INDEXED, Output, Program
from .._options import Options
from .alignment import align_products
from .batching import in_batches
from .description import Description
from .donation import Donations
from .effects import copy_operands, in_place_scatter, op_name
from .leftovers import close_gaps, drop_empty_buffers
from .lowering import Lowering, Support
from .partition import Group, Partition, partition_nodes
from .rules import Role
from .rules.operands import RefusedError
from .tied_embeddings import add_embedding_gradients_in_place

CallMaker = Callable[[Graph, Program, Sequence[Node]], Node]
"""Adds a node that calls a program with some arguments, and gives a sequence of its outputs.

For a batch, the arguments and the outputs are those of each call in turn.
"""


class Outcome(NamedTuple):
    programs: list[Program]
    declined: list[tuple[str, str]]
    """An op and the reason, for each node that does work and stays with PyTorch."""
    refused: list[Node]
    """Those of them for which eager may raise an error, so which only ATen may run."""


def fuse_graph(graph: Graph, options: Options, make_call: CallMaker, donate: bool) -> Outcome:
    """``donate`` lets regions overwrite dead arguments, if nobody else plans the graph's memory."""
    close_gaps(graph)
    drop_empty_buffers(graph)
    if donate:  # Inductor pads by itself, and wants no writes.
        align_products(graph, options.deny)
        add_embedding_gradients_in_place(graph, options.deny)
    lowering = Lowering(graph, options.deny, may_overwrite=donate)
    nodes = list(graph.nodes)
    supports, reasons = _classify(nodes, lowering)
    partition = partition_nodes(nodes, supports, lowering.describe)
    while rejected := _rejected(partition, options.max_regions):
        for node, reason in rejected.items():
            reasons[node] = DeclinedError(reason)
            del supports[node]
        partition = partition_nodes(nodes, supports, lowering.describe)

    programs: dict[Group, Program] = {}
    arguments: dict[Group, list[Node]] = {}
    for group in partition.groups:
        members = partition.members(group)
        program, arguments[group] = lowering.program(group.target, members, group.outputs)
        programs[group] = replace(
            program, copy_strided=options.noncontiguous == "copy", specialize=options.specialize
        )
    if donate:
        donations = Donations(partition.order, arguments, lowering.describe)
        programs = {group: _overwriting(one, group, donations) for group, one in programs.items()}

    idle = _idle_copies(programs)
    declined = _declined(partition, {n: why for n, why in reasons.items() if n not in idle})
    if donate:
        _scatter_in_place(partition.staying & reasons.keys(), donations)

    def add_call(batch: list[Group]) -> Node:
        return make_call(graph, programs[batch[0]], [n for one in batch for n in arguments[one]])

    order: Iterable[Node | list[Group]] = (
        item if isinstance(item, Node) else [item] for item in partition.order[:-1]
    )
    if donate:  # Inductor's op for a region takes one call.
        order = in_batches(partition, programs, arguments)
    _rebuild(graph, partition, order, add_call)
    refused = [node for node, reason in reasons.items() if isinstance(reason, RefusedError)]
    return Outcome(list(programs.values()), declined, refused)


def _overwriting(program: Program, group: Group, donations: Donations) -> Program:
    # A tensor that is passed as a number has no memory to give.
    tensors = {value.attr[0] for value in program.arguments if value.op == "tensor"}
    outputs = []
    for output, node in zip(program.outputs, group.outputs, strict=True):
        target = donations.target(group, node)
        is_safe = group.target.aborts_on_faults or _is_stored_after_checks(program, output)
        outputs.append(output._replace(target=target) if is_safe and target in tensors else output)
    donated = tuple(position for position in donations.donated(group) if position in tensors)
    return replace(program, outputs=tuple(outputs), donated=donated)


def _idle_copies(programs: dict[Group, Program]) -> set[Node]:
    """Those into a target that their region writes itself."""
    return {
        user
        for group, program in programs.items()
        for output, node in zip(program.outputs, group.outputs, strict=True)
        if output.target is not None
        for user in filter(copy_operands, node.users)
    }


def _scatter_in_place(declined: Iterable[Node], donations: Donations) -> None:
    for node in declined:
        in_place = in_place_scatter(node.target)
        if in_place and donations.may_work_in_place(node):
            node.target = in_place


def _is_stored_after_checks(program: Program, output: Output) -> bool:
    """If not, a call that raises an error could leave wrong values in the user's tensor."""
    failing = {value.op for value in program.values if value.may_fail}
    is_scatter = program.values[output.value].op == "scatter"
    return not failing or (is_scatter and failing.issubset(INDEXED))


def _classify(
    nodes: list[Node], lowering: Lowering
) -> tuple[dict[Node, Support], dict[Node, DeclinedError]]:
    supports: dict[Node, Support] = {}
    reasons: dict[Node, DeclinedError] = {}
    for node in nodes:
        if node.target is operator.getitem:
            (parent, *_) = node.all_input_nodes
            if parent in supports:
                supports[node] = Support(supports[parent].role, supports[parent].target, (parent,))
        elif node.op == "call_function":
            try:
                supports[node] = lowering.support(node)
            except DeclinedError as reason:
                if isinstance(lowering.describe(node), Description | list):
                    reasons[node] = reason.with_traceback(None)
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                # A later torch may give an op a schema, or arguments, that are new to its rule.
                reasons[node] = DeclinedError(f"its rule cannot read it: {error!r}")
                message = f"a rule of dvm-graph-fusion failed on {op_name(node)}: {error!r}"
                warnings.warn(f"{message}. The op stays with PyTorch.", stacklevel=1)
    return supports, reasons


def _rejected(partition: Partition, max_regions: int | None) -> dict[Node, str]:
    """The nodes to give up, of groups that must not become regions."""
    rejected, accepted = {}, 0
    for group in partition.groups:
        device = group.target.device
        has_tensor = any(
            isinstance(value, Description)
            and value.device == device
            and not value.is_host_number(device)
            for value in map(partition.describe, partition.inputs(group))
        )
        if has_tensor and (max_regions is None or accepted < max_regions):
            accepted += 1
            continue
        reason = "beyond max_regions" if has_tensor else "its region would have no tensor input"
        working = [n for n in group.members if partition.home.get(n) is group]
        # A range that PyTorch makes will do for an input.
        ranges = [n for n in partition.members(group) if op_name(n).startswith("aten.arange.")]
        rejected.update(dict.fromkeys(ranges if ranges and not has_tensor else working, reason))
    return rejected


_LEFT_OUT = {
    Role.PRODUCT: "no fusible work follows the product",
    Role.CONSTANT: "a constant that is needed as a tensor",
}


def _declined(partition: Partition, reasons: dict[Node, DeclinedError]) -> list[tuple[str, str]]:
    declined = []
    for node in partition.order:
        if isinstance(node, Node) and node.target is not operator.getitem:
            support = partition.supports.get(node)
            reason = _LEFT_OUT.get(support.role) if support else reasons.get(node)
            if reason:
                declined.append((op_name(node), str(reason)))
    return declined


def _rebuild(
    graph: Graph,
    partition: Partition,
    order: Iterable[Node | list[Group]],
    add_call: Callable[[list[Group]], Node],
) -> None:
    end = partition.nodes[-1]
    replacements: dict[Node, Node] = {}
    for item in order:
        if isinstance(item, Node):
            end.prepend(item)
            continue
        with graph.inserting_before(end):
            call = add_call(item)
            outputs = [node for group in item for node in group.outputs]
            call.meta["val"] = [node.meta["val"] for node in outputs]
            for number, node in enumerate(outputs):
                replacements[node] = graph.call_function(operator.getitem, (call, number))
                replacements[node].meta.update(node.meta)
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    placed = set(partition.order)
    for node in reversed(partition.nodes):
        if node not in placed:
            graph.erase_node(node)
