"""Finds calls of one region that can be made at once, as for like parameters in an optimizer."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby

from torch.fx import Node

from .._ir.program import Program
from .effects import before_views
from .foreach import is_listed
from .partition import Group, Partition

# Up to so many times the points of a stacked kernel, a launch is still a large part of the time.
# A batch holds the temporaries of all its calls at once, so larger ones stay apart.
MIDDLING = 16


def in_batches(
    partition: Partition,
    programs: Mapping[Group, Program],
    arguments: Mapping[Group, Sequence[Node]],
) -> Iterator[Node | list[Group]]:
    """Its order, or one that is as safe.

    Only groups from list ops share a batch; and neighbours, such as the norms of queries and keys.
    """

    def company(item: Node | Group) -> Hashable:
        if isinstance(item, Node) or not item.target.batches_calls:
            return None
        if any(value.op == "matmul" for value in programs[item].values):
            return None
        if any(map(is_listed, item.members)):
            return "listed"
        most = partition.most_elements([*arguments[item], *item.members])
        stacked = item.target.stacked_points
        return programs[item] if stacked < most <= MIDDLING * stacked else None

    for shared, items in groupby(partition.order[:-1], company):
        if shared is None:
            yield from (item if isinstance(item, Node) else [item] for item in items)
        else:
            yield from _batches([i for i in items if isinstance(i, Group)], programs, arguments)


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
