"""Who computes and who overwrites each tensor in Dynamo's graph, which is not functional."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _compat
from .._compat import example_of
from .._options import DeclinedError

# Functions from these modules write only where their name or their arguments say so.
KNOWN_MODULES = {
    "_operator",
    "builtins",
    "torch",
    "torch._C._linalg",
    "torch._C._nn",
    "torch._C._special",
    "torch._tensor",
    "torch.functional",
    "torch.nn.functional",
}
WRITING_OPERATORS = {
    "setattr",
    "setitem",
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")),
    *(f"i{name}" for name in ("and", "or", "xor", "lshift", "rshift")),
}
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
        self._writers: dict[int, list[Node]] = collections.defaultdict(list)
        for node in self.order:
            for written in written_by(node):
                for storage in _storages(written):
                    self._writers[storage].append(node)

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

    def writers(self, node: Node, before: Node) -> list[Node]:
        """The nodes that may write to this one's memory ahead of ``before``."""
        found = (writer for key in _storages(node) for writer in self._writers.get(key, ()))
        return [writer for writer in found if self.order[writer] < self.order[before]]

    def computation(self, node: Node, reader: Node) -> tuple[Node, ...]:
        """Everything that gives ``node`` the value that ``reader`` sees, if it needs no data."""
        found, pending = set(), [node]
        while pending:
            node = pending.pop()
            if node in found:
                continue
            if node not in self.order:  # a checkpoint, or a node that a rewrite has added
                raise DeclinedError("the mask depends on data")
            found.add(node)
            if node in self.passed_in:
                pending.append(self.passed_in[node])
            elif name_of(node):
                pending += _value_inputs(node)
            else:
                raise DeclinedError("the mask depends on data")
            pending += self.writers(node, reader)
        return tuple(sorted(found, key=self.order.__getitem__))


def _storages(node: Node) -> list[int]:
    return [_compat.storage_key(t) for t in tensors_in(node) if t.layout == torch.strided]


def written_by(node: Node) -> list[Node]:
    if not node.op.startswith("call"):
        return []
    name = name_of(node)
    if not name or "out" in node.kwargs or _compat.is_mutating(node.target):
        return node.all_input_nodes
    is_in_place = name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__")
    may_be_flagged = getattr(node.target, "__module__", None) == "torch.nn.functional" and any(
        argument is True for argument in node.args
    )
    if is_in_place or may_be_flagged or node.kwargs.get("inplace"):
        return node.all_input_nodes if name.startswith("_") else node.all_input_nodes[:1]
    return node.all_input_nodes[:1] if name.strip("_") in WRITING_OPERATORS else []


def _value_inputs(node: Node) -> list[Node]:
    """The tensors whose elements the node reads. Sizes are symbols, and need no computing."""
    position = METADATA_ARGUMENT.get(name_of(node))
    arguments = [argument for index, argument in enumerate(node.args) if index != position]
    inputs: list[Node] = []
    torch.fx.map_arg((arguments, node.kwargs), inputs.append)
    return [source for source in inputs if tensors_in(source) or example_of(source) is None]
