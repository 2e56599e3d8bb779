"""Groups supported nodes into regions, in near-linear time.

Every group has a position in the graph's order, and a node only ever moves to a position that is
after its operands and before its users. So no cycle can arise, and none is searched for. Nodes
that stay with PyTorch keep their order, and nothing moves across a mutation.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node

from ..lowering import Support
from .groups import Group, Partition
from .lifting import lift_groups
from .sinking import sink_nodes

__all__ = ["Group", "Partition", "partition_nodes"]


def partition_nodes(
    nodes: list[Node], supports: Mapping[Node, Support], describe: Callable[[Node], Any]
) -> Partition:
    partition = Partition(nodes, supports, describe)
    sink_nodes(partition)
    lift_groups(partition)
    partition.finish()
    return partition
