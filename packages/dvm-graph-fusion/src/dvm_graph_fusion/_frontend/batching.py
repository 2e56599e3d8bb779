"""Finds calls of one region that can be made at once, as for like parameters in an optimizer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from torch.fx import Node

from .._ir.program import Program
from .effects import before_views
from .lists import is_listed
from .partition import Group


def in_batches(
    order: Sequence[Node | Group],
    programs: Mapping[Group, Program],
    arguments: Mapping[Group, Sequence[Node]],
) -> Iterator[Node | list[Group]]:
    """The same items in an order that is as safe. Only groups from list ops share a batch."""

    def may_batch(item: Node | Group) -> bool:
        if isinstance(item, Node) or not item.target.batches_calls:
            return False
        has_product = any(value.op == "matmul" for value in programs[item].values)
        return any(map(is_listed, item.members)) and not has_product

    for are_listed, items in groupby(order, may_batch):
        if are_listed:
            yield from _batches([i for i in items if isinstance(i, Group)], programs, arguments)
        else:
            yield from (item if isinstance(item, Node) else [item] for item in items)


def _batches(
    groups: Sequence[Group],
    programs: Mapping[Group, Program],
    arguments: Mapping[Group, Sequence[Node]],
) -> list[list[Group]]:
    """Each is in the wave after those that make its arguments, or read what it overwrites."""
    made: dict[Node, int] = defaultdict(int)
    read: dict[Node, int] = defaultdict(int)
    waves: dict[int, dict[Program, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        program, owners = programs[group], [before_views(node) for node in arguments[group]]
        places = [*program.donated, *(out.target for out in program.outputs)]
        overwritten = [owners[place] for place in places if place is not None]
        wave = 1 + max([0, *(made[node] for node in owners), *(read[node] for node in overwritten)])
        made.update(dict.fromkeys(group.outputs, wave))
        read.update({node: max(read[node], wave) for node in owners})
        waves[wave][program].append(group)
    return [batch for wave in sorted(waves) for batch in waves[wave].values()]
