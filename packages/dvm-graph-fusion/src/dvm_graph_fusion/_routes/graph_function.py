"""Turns an FX graph with regions into a Python function that can be cached."""

import keyword
import linecache
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _compat
from .._frontend.description import Description, describe
from .._frontend.effects import is_view, op_name, output_views, shared_operands
from .._frontend.rules import RULES, Role
from .._frontend.staggering import is_staggered, staggered_product
from .._ir.program import Program
from .._runtime.region import Region, region_for
from .._targets import target_for

# Python's own bindings for the commonest ops cost a third of what torch.ops does.
_METHODS = {
    "aten.view.default": "view",
    "aten._unsafe_view.default": "view",  # which shares its base's version counter
    "aten.t.default": "t",
    "aten.transpose.int": "transpose",
    "aten.permute.default": "permute",
    "aten.unsqueeze.default": "unsqueeze",
    "aten.detach.default": "detach",
    "aten.mm.default": "mm",
    "aten.bmm.default": "bmm",
    "aten.addmm.default": "addmm",
    "aten.copy_.default": "copy_",
}
_CONTIGUOUS_RESULTS = ("aten.mm.default", "aten.bmm.default", "aten.addmm.default")


def call_region(program_json: str, *args: Any) -> tuple[torch.Tensor, ...]:
    return region_for(program_json)._run(*args)


def resolve_negation(inputs: list[Any]) -> list[Any]:
    """A backward's inputs have no guards, and a kernel would miss the sign of a lazy negation."""
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor) and value.is_neg():
            inputs[position] = value.resolve_neg()
    return inputs


def add_region_call(graph: Graph, program: Program, args: Sequence[Node]) -> Node:
    return graph.call_function(call_region, (program.to_json(), *args))


@dataclass(frozen=True)
class Source:
    """Code whose names ``k0``, ``k1`` ... are the constants. It holds no text of the user's."""

    text: str
    constants: tuple[tuple[str, Any], ...]
    """Each is an object, the name of an op, or a region's program."""

    @property
    def regions(self) -> list[Region]:
        """In the order in which they run. The code was written from its end."""
        return [region_for(value) for kind, value in self.constants[::-1] if kind == "region"]

    def load(self) -> Callable[[list[Any]], Any]:
        """The function, which takes a list of inputs and empties it."""
        names: dict[str, Any] = {"reinterpret": _compat.reinterpret_tensor()}
        for number, (kind, value) in enumerate(self.constants):
            if kind == "op":
                value = operator.attrgetter(value)(torch.ops)
            names[f"k{number}"] = region_for(value)._run if kind == "region" else value
        filename = f"<dvm graph {hash(self.text) % 2**32:08x}>"
        linecache.cache[filename] = (len(self.text), None, self.text.splitlines(True), filename)
        code = compile(self.text, filename, "exec")
        exec(code, names)
        if not self.regions:
            return names["run"]
        named = names | {
            f"k{number}": region_for(value)._run_by_name
            for number, (kind, value) in enumerate(self.constants)
            if kind == "region"
        }
        exec(code, named)
        run, run_by_name = names["run"], named["run"]
        is_profiling = _compat.is_profiling
        return lambda inputs: run_by_name(inputs) if is_profiling() else run(inputs)


def generate(
    graph: Graph, owner: Any, inputs_are_guarded: bool, for_autograd: bool = False
) -> Source:
    """``owner`` has the graph's attributes. Guarded inputs have the strides that were traced.

    Code that is ``for_autograd`` makes each view by its own op.
    """
    return _Generator(graph, owner, inputs_are_guarded, for_autograd).run()


class _Generator:
    def __init__(
        self, graph: Graph, owner: Any, inputs_are_guarded: bool, for_autograd: bool
    ) -> None:
        self.graph, self.owner, self.for_autograd = graph, owner, for_autograd
        self.inputs = graph.find_nodes(op="placeholder")
        self.names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
        self.constants: list[tuple[str, Any]] = []
        self.base: dict[Node, Node] = {}
        """For a tensor whose strides are certain, the one that it is a view of, or itself."""
        self.tracked_views: set[Node] = set()
        tracked = _tracked_nodes(graph)
        for node in filter(_has_fixed_layout, () if for_autograd else graph.nodes):
            parent = node.args[0] if node.args and isinstance(node.args[0], Node) else None
            if _is_plain_view(node) and parent in self.base:
                self.base[node] = self.base[parent]
                if node in tracked:
                    self.tracked_views.add(node)
            elif (
                (node.op == "placeholder" and inputs_are_guarded)
                or (node.target is operator.getitem and parent and parent.target is call_region)
                or (op_name(node) in _CONTIGUOUS_RESULTS and describe(node).is_contiguous)
            ):
                self.base[node] = node

    def run(self) -> Source:
        lines: list[str] = []
        live: set[Node] = set()
        for node in reversed(self.graph.nodes):
            is_folded = self.base.get(node, node) is not node
            is_pure = is_folded or node.target is operator.getitem or _is_size(node)
            if node.op == "placeholder" or (is_pure and node not in live):
                continue
            operands = [self.base[node]] if is_folded else node.all_input_nodes
            if node.op == "output":
                lines.append(f"return {self._text(node.args[0])}")
                # Autograd restricts writes to a view that was made without it.
                for (view, *_), is_shared in output_views(self.graph):
                    if not (is_shared or self.for_autograd):
                        lines.append(f"{self.names[view]} = {self.names[view]}.detach()")
            else:
                dying = [self.names[operand] for operand in operands if operand not in live]
                if dying:
                    lines.append(f"del {', '.join(dying)}")
                value = self._view(node) if is_folded else self._call(node)
                lines.append(f"{self.names[node]} = {value}" if node in live else value)
            live.update(operands)
        unpack = "".join(f"{self.names[node] if node in live else '_'}, " for node in self.inputs)
        body = [f"[{unpack}] = inputs", "_ = inputs.clear()", *reversed(lines)]
        return Source("\n    ".join(["def run(inputs):", *body]) + "\n", tuple(self.constants))

    def _view(self, node: Node) -> str:
        """A whole chain of views, in one step."""
        view, base = describe(node), self.base[node]
        offset = _offset(node) - _offset(base)
        name, layout = self.names[base], f"{view.shape}, {view.strides}"
        if node not in self.tracked_views:
            return f"reinterpret({name}, {layout}, {offset})"
        start = f", {name}.storage_offset() + {offset}" if offset else ""
        return f"{name}.as_strided({layout}{start})"

    def _call(self, node: Node) -> str:
        target: Any = node.target
        if node.op == "get_attr":
            return self._constant("object", operator.attrgetter(target)(self.owner))
        args = list(node.args)
        if target is operator.getitem:
            return f"{self._text(args[0])}[{self._text(args[1])}]"
        if node.meta.get("is_counted"):  # A region may have written into the input itself.
            ours, theirs = map(self._text, args[:2])
            return f"{ours} if {ours} is {theirs} else {ours}.copy_({theirs})"
        if node.op == "call_method":
            function = f"getattr({self._text(args.pop(0))}, {self._text(target)})"
        elif node.op == "call_module":
            function = self._constant("object", operator.attrgetter(target)(self.owner))
        elif target is call_region:
            function = self._constant("region", args.pop(0))
        elif is_staggered(node):
            function = self._constant("object", staggered_product)
        elif op_name(node) in _METHODS and isinstance(args[0], Node):
            function = f"{self._text(args.pop(0))}.{_METHODS[op_name(node)]}"
        elif isinstance(target, _compat.OpOverload):
            function = self._constant("op", str(target))
        else:
            function = self._constant("object", target)
        texts = [self._text(arg) for arg in args]
        for name, value in node.kwargs.items():
            is_plain = name.isidentifier() and not keyword.iskeyword(name)
            text = self._text(value)
            texts.append(f"{name}={text}" if is_plain else f"**{{{self._text(name)}: {text}}}")
        return f"{function}({', '.join(texts)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if value is None or type(value) in (bool, int):
            return repr(value)
        if isinstance(value, list | tuple):
            members = "".join(f"{self._text(member)}, " for member in value)
            return f"[{members}]" if isinstance(value, list) else f"({members})"
        if isinstance(value, dict):
            return f"dict({self._text(list(value.items()))})"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        return self._constant("object", value)

    def _constant(self, kind: str, value: Any) -> str:
        self.constants.append((kind, value))
        return f"k{len(self.constants) - 1}"


def _is_plain_view(node: Node) -> bool:
    """``reshape`` may copy, and ``view.dtype`` is more than a layout."""
    rule, name = RULES.get(op_name(node)), op_name(node)
    return (
        rule is not None
        and rule.role == Role.VIEW
        and not name.startswith(("aten.reshape", "aten.view.dtype"))
    )


def _tracked_nodes(graph: Graph) -> set[Node]:
    """Those that are written, or that may outlive the call, themselves or through a view.

    Autograd notices a change to a saved tensor by a counter, which only a true view shares.
    """
    tracked: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output":
            tracked.update(node.all_input_nodes)
        elif node.target is call_region:
            continue
        elif is_view(node) or node.target is operator.getitem:
            if node in tracked:
                tracked.update(shared_operands(node))
        else:
            tracked.update(shared_operands(node))
    return tracked


def _has_fixed_layout(node: Node) -> bool:
    value = node.meta.get("val")
    if not (isinstance(value, torch.Tensor) or "offset" in node.meta):
        return False
    description: Description = describe(node)
    if description.problem or description.torch_dtype.is_complex:  # It may be lazily conjugated.
        return False
    numbers = (*description.shape, *description.strides, _offset(node))
    has_plain_strides = target_for(description.device).has_plain_strides
    return has_plain_strides and all(type(number) is int for number in numbers)


def _offset(node: Node) -> Any:
    """A recorded node has a description in place of a tensor."""
    return node.meta["offset"] if "offset" in node.meta else node.meta["val"].storage_offset()


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt) and not node.is_impure()
