"""Who computes and who overwrites each tensor in Dynamo's graph, which is not functional."""

import bisect
import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _compat
from .._compat import example_of
from .._ledger import DeclinedError

# Functions from these modules write only where their name or their arguments say so.
KNOWN_MODULES = {
    "_operator",
    "builtins",
    "torch",
    "torch.functional",
    "torch.nn.functional",
    *_compat.FUNCTION_MODULES,
}
WRITING_OPERATORS = {
    "setattr",
    "setitem",
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")),
    *(f"i{name}" for name in ("and", "or", "xor", "lshift", "rshift")),
}
# These update statistics, noise or a table that they are given, although their names do not say so.
QUIET_WRITERS = ("batch_norm", "instance_norm", "embedding", "rrelu", "fake_quant")
# After one of these, Dynamo's example of a tensor no longer describes it at its earlier uses.
RESTRIDING = {
    *("set_", "resize_", "resize_as_", "resize_storage_bytes_", "as_strided_"),
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
}
MAX_MASK_NODES = 400
# Dynamo does not check that inputs stay apart from call to call, so they count as one storage.
INPUTS = 0
# The position of an argument of which only the shape, dtype and device are read.
METADATA_ARGUMENT = {
    **dict.fromkeys(("new_ones", "new_zeros", "new_full", "new_empty", "new_tensor"), 0),
    **dict.fromkeys(("ones_like", "zeros_like", "full_like", "empty_like"), 0),
    **dict.fromkeys(("to", "type_as", "expand_as", "view_as"), 1),
}


def name_of(node: Node) -> str:
    """The name of a method or known function, such as "view"; empty for anything else."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    library = _compat.library_of(node.target)
    is_known = library == "aten" if library else node.target.__module__ in KNOWN_MODULES
    return getattr(node.target, "__name__", "").partition(".")[0] if is_known else ""


def tensors_in(node: Any) -> list[torch.Tensor]:
    leaves = _compat.tree_leaves(example_of(node))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


class Dataflow:
    """One graph's nodes in the order in which they run, with checkpointed bodies inlined."""

    def __init__(self, gm: GraphModule) -> None:
        self.modules = [gm]
        self.passed_in: dict[Node, Node] = {}
        """For a checkpointed body's placeholder, the argument that it stands for."""
        self.order = {node: index for index, node in enumerate(self._walk(gm))}
        _check_plain(self.order)
        sources = (node for node in gm.graph.nodes if node.op in ("placeholder", "get_attr"))
        self._inputs = {storage for node in sources for storage in _storages(node)}
        returned = gm.graph.output_node().all_input_nodes
        self._outside = {INPUTS, *(key for node in returned for key in self.storages(node))}
        self._nodes = list(self.order)
        self._mode_switches = [
            index
            for node, index in self.order.items()
            if _compat.switches_grad_mode(_target_name(node))
        ]
        self._writes: dict[int, list[int]] = collections.defaultdict(list)
        for node, index in self.order.items():
            for key in {key for written in written_by(node) for key in self.storages(written)}:
                self._writes[key].append(index)

    def _walk(self, gm: GraphModule) -> Iterator[Node]:
        for node in gm.graph.nodes:
            if not _compat.is_checkpoint(node):
                yield node
                continue
            body: Any = gm.get_submodule(node.args[0].target)
            self.modules.append(body)
            calls = gm.graph.find_nodes(op="get_attr", target=node.args[0].target)
            if sum(len(call.users) for call in calls) == 1:
                placeholders = body.graph.find_nodes(op="placeholder")
                pairs = zip(placeholders, node.args[1:], strict=False)
                self.passed_in.update(pair for pair in pairs if isinstance(pair[1], Node))
            yield from self._walk(body)

    def storages(self, node: Node) -> list[int]:
        return [INPUTS if key in self._inputs else key for key in _storages(node)]

    def is_written(self, node: Node, after: Node, before: Node | None = None) -> bool:
        """Whether this node's memory may be written between two nodes, or after one."""
        writes = (self._writes.get(key, []) for key in self.storages(node))
        return any(self._has_one_between(indices, after, before) for indices in writes)

    def changes_grad_mode(self, after: Node, before: Node) -> bool:
        return self._has_one_between(self._mode_switches, after, before)

    def _has_one_between(self, indices: list[int], after: Node, before: Node | None) -> bool:
        stop = bisect.bisect_left(indices, self.order[before]) if before else len(indices)
        return bisect.bisect_right(indices, self.order[after]) < stop

    def is_seen_outside(self, node: Node) -> bool:
        """Whether the caller may hold this node's memory."""
        return not self._outside.isdisjoint(self.storages(node))

    def computation(self, node: Node, reader: Node) -> tuple[Node, ...]:
        """Everything that gives ``node`` the value that ``reader`` sees, if it needs no data."""
        found, pending = set(), [node]
        storages: set[int] = set()
        while pending:
            node = pending.pop()
            if node in found:
                continue
            if node not in self.order:  # a checkpoint, or a node that a rewrite has added
                raise DeclinedError("the mask depends on data")
            found.add(node)
            if len(found) > MAX_MASK_NODES:
                raise DeclinedError(f"the mask takes over {MAX_MASK_NODES} operations to make")
            if node in self.passed_in:
                pending.append(self.passed_in[node])
            elif name_of(node):
                pending += _value_inputs(node)
            else:
                raise DeclinedError("the mask depends on data")
            for key in set(self.storages(node)) - storages:
                storages.add(key)
                writes = self._writes.get(key, [])
                count = min(bisect.bisect_left(writes, self.order[reader]), MAX_MASK_NODES + 1)
                pending += (self._nodes[index] for index in writes[:count])
        return tuple(sorted(found, key=self.order.__getitem__))


def _check_plain(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if _target_name(node) in RESTRIDING:
            raise DeclinedError("the graph changes a tensor's shape or storage in place")
        is_transformed = any(_compat.is_transformed(tensor) for tensor in tensors_in(node))
        if is_transformed or _compat.makes_dual_tensor(_target_name(node)):
            raise DeclinedError("the graph is under torch.func or forward-mode differentiation")


def _target_name(node: Node) -> str:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def _storages(node: Node) -> list[int]:
    return [_compat.storage_key(t) for t in tensors_in(node) if t.layout == torch.strided]


def written_by(node: Node) -> list[Node]:
    if not node.op.startswith("call"):
        return []
    name = name_of(node)
    if not name or "out" in node.kwargs or _compat.is_mutating(node.target):
        return node.all_input_nodes
    if any(part in name for part in QUIET_WRITERS):
        inputs = node.all_input_nodes
        return [n for n in inputs if any(tensor.is_floating_point() for tensor in tensors_in(n))]
    is_in_place = name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__")
    may_be_flagged = getattr(node.target, "__module__", None) == "torch.nn.functional" and any(
        argument is True for argument in node.args
    )
    is_operator = name.strip("_") in WRITING_OPERATORS
    if not (is_in_place or may_be_flagged or is_operator or node.kwargs.get("inplace")):
        return []
    # Given by keyword or in a list, the written tensors need not come first.
    is_first = node.args and isinstance(node.args[0], Node)
    is_private = name.startswith("_") and not is_operator
    return node.all_input_nodes[:1] if is_first and not is_private else node.all_input_nodes


def _value_inputs(node: Node) -> list[Node]:
    """The tensors whose elements the node reads. Sizes are symbols, and need no computing."""
    position = METADATA_ARGUMENT.get(name_of(node))
    arguments = [argument for index, argument in enumerate(node.args) if index != position]
    inputs: list[Node] = []
    torch.fx.map_arg((arguments, node.kwargs), inputs.append)
    return [source for source in inputs if tensors_in(source) or example_of(source) is None]
