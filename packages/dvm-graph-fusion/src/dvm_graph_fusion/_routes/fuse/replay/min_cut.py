"""The cheapest set of vertices that parts the sources of a graph from its sinks."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)

_ENTRY, _EXIT = 0, 1


def cheapest_cut(
    costs: Mapping[Vertex, float],
    edges: Iterable[tuple[Vertex, Vertex]],
    sources: Collection[Vertex],
    sinks: Collection[Vertex],
) -> set[Vertex]:
    """Of equally cheap cuts, the one nearest the sinks.

    networkx takes longer to import than this takes for a model, whose paths are all short.
    """
    # The flow runs against the edges, from each sink in turn, so a search stays near its sink.
    room: dict[Any, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
    for vertex, cost in costs.items():
        room[vertex, _ENTRY][vertex, _EXIT] = cost
    for operand, user in edges:
        room[user, _EXIT][operand, _ENTRY] = math.inf
    ends = {(vertex, _EXIT) for vertex in sources}

    saturated: set[Any] = set()
    for sink in sinks:
        while (sink, _ENTRY) not in saturated:
            came_from, end = _search(room, (sink, _ENTRY), ends, saturated)
            if end is None:
                saturated.update(came_from)
            else:
                _push(room, came_from, end)
    return {v for v in costs if (v, _ENTRY) in saturated and (v, _EXIT) not in saturated}


def _search(
    room: dict[Any, dict[Any, float]], start: Any, ends: set[Any], saturated: set[Any]
) -> tuple[dict[Any, Any], Any]:
    came_from, queue = {start: None}, deque([start])
    while queue:
        here = queue.popleft()
        if here in ends:
            return came_from, here
        for there, left in room[here].items():
            if left > 0 and there not in came_from and there not in saturated:
                came_from[there] = here
                queue.append(there)
    return came_from, None


def _push(room: dict[Any, dict[Any, float]], came_from: dict[Any, Any], end: Any) -> None:
    path = []
    while came_from[end] is not None:
        path.append((came_from[end], end))
        end = came_from[end]
    amount = min(room[here][there] for here, there in path)
    if amount == math.inf:
        raise ValueError("no cut has a finite cost")
    for here, there in path:
        room[here][there] -= amount
        room[there][here] += amount
