"""The second sweep, from the graph's start: a group joins an earlier one where that pays.

That is a group that gives it an input, or that reads its largest input; or, if both are small, the
last one that it could share a launch with.
"""

from torch.fx import Node

from ..foreach import is_listed
from .groups import MAX_GROUP, NEAR, Group, Partition


def lift_groups(partition: Partition) -> None:
    last_reader: dict[Node, Group] = {}
    last_small: Group | None = None
    kept = []
    for group in partition.groups:
        if any(map(is_listed, group.members)):  # It shares its launches with like groups.
            kept.append(group)
            continue
        inputs = partition.inputs(group)
        most = partition.most_elements(inputs)
        largest = [node for node in inputs if partition.most_elements([node]) == most]
        related = {*map(partition.home.get, inputs), *map(last_reader.get, largest)}
        candidates = sorted(filter(None, related), key=lambda other: -other.position)
        is_small = _is_small(partition, group, inputs)
        if is_small and last_small:
            candidates.append(last_small)

        host = next((one for one in candidates if _may_lift(partition, group, inputs, one)), None)
        if host is not None:
            _merge(partition, group, host)
        else:
            host = group
            kept.append(group)
            if is_small:
                last_small = group
        last_reader.update(dict.fromkeys(largest, host))
    partition.groups = kept


def _is_small(partition: Partition, group: Group, inputs: list[Node]) -> bool:
    limit = group.target.stacked_points
    return limit > 0 and partition.most_elements([*inputs, *group.members]) <= limit


def _may_lift(partition: Partition, group: Group, inputs: list[Node], host: Group) -> bool:
    if group.target is not host.target or len(group.members) + len(host.members) > MAX_GROUP:
        return False
    if group.position - host.position > NEAR:
        return False
    if not partition.is_open_between(host.position, group.position):
        return False
    outside = partition.outside(group.members)
    return all(
        _exists_from(partition, node) < host.position
        or (partition.home.get(node) is host and node not in outside)
        for node in inputs
    )


def _exists_from(partition: Partition, node: Node) -> int:
    """A floating view can be made as soon as what it views exists."""
    latest, pending = 0, [node]
    while pending:
        node = pending.pop()
        if node in partition.floating:
            pending += node.all_input_nodes
        elif node in partition.home:
            latest = max(latest, partition.home[node].position)
        else:
            latest = max(latest, partition.position[node])
    return latest


def _merge(partition: Partition, group: Group, host: Group) -> None:
    host.members |= group.members
    for node in group.members:
        if partition.home.get(node) is group:
            partition.home[node] = host
