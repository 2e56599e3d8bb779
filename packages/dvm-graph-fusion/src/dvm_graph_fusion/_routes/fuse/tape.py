"""Writes down the ATen ops that run, as an FX graph. ``nodes.py`` says what its nodes hold."""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _compat
from ..._frontend import effects
from ..._frontend.description import Description
from ..._frontend.rules import RULES
from . import nodes
from .errors import UnreplayableError
from .nodes import add_node

aten = torch.ops.aten

MAX_NODES = 100_000

_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_LAYOUT_QUESTIONS = (aten.is_same_size.default, aten._has_compatible_shallow_copy_type.default)
# They depend on more than their operands' values and layouts, though no tag says so.
_IMPURE = (
    "from_file",
    "record_stream",
    "_print",
    "is_pinned",
    "is_set_to",
    "_pack_padded_sequence",
)
CUSTOM_FUNCTION = "its backward would run a custom autograd.Function"
_SHAPED_BY_VALUES = "the shape of its result depends on a tensor's values"


class Tape:
    def __init__(self, graph: Graph, find_input: Callable[[torch.Tensor], Node]) -> None:
        self.graph = graph
        self.constants: dict[Node, torch.Tensor] = {}
        self.used: set[int] = set()
        """The ids of the tensors that ops have taken."""
        self._find_input = find_input
        self._nodes: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}

    def node(self, tensor: torch.Tensor) -> Node:
        found = self._nodes.get(id(tensor))
        if found is None or found[0]() is not tensor:
            return self._find_input(tensor)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnreplayableError(f"it makes a {type(tensor).__name__}")
        return found[1]

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = weakref.ref(tensor), node

    def placeholder(self, value: Any) -> Node:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(f"n{len(self.graph.nodes)}")
        if isinstance(value, torch.Tensor):
            self._describe(node, value, nodes.new_memory())
            node.meta["requires_grad"] = value.requires_grad
        else:
            node.meta["val"] = value
        return node

    def operands(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Before the op runs, which may change them."""
        _check(op, args, kwargs)
        if len(self.graph.nodes) > MAX_NODES:
            raise UnreplayableError(f"it runs over {MAX_NODES:,} ops")
        if op is aten.lift_fresh.default:
            return (), {}
        has_offset = (
            _compat.base_name(op).startswith("as_strided") and len(args) > 3 and args[3] is not None
        )
        if has_offset and nodes.root_of(self.node(args[0])).op == "placeholder":
            raise UnreplayableError("it calls as_strided on an input, whose offset has no guard")
        return self._operand(args), {name: self._operand(value) for name, value in kwargs.items()}

    def add(
        self, op: Any, operands: tuple[Any, Any], args: Any, kwargs: Any, result: Any
    ) -> Node | None:
        """Returns its node, unless it is written down as other ops."""
        if op is aten.lift_fresh.default:
            self._add_literal(result)
        elif op in _BATCH_NORMS and args[3] is not None:
            self._add_batch_norm(operands[0], args, result)
        elif torch.Tag.inplace_view in op.tags:
            self._add_view_in_place(op, operands, result)
        elif op not in _LAYOUT_QUESTIONS:
            node = self.call(op, *operands)
            if isinstance(result, bool | int | float | complex):
                node.meta["read"] = repr(result)
            shared = [args[0]] if effects.may_give_view(op) else []
            for value in effects.written_values(op, args, kwargs):
                shared += value if isinstance(value, list | tuple) else [value]
            self._add_result(node, result, [tensor for tensor in shared if tensor is not None])
            self._check_memory(node, result, args)
            return node
        return None

    def call(self, target: Any, args: Any, kwargs: Any = None) -> Node:
        node = add_node(self.graph, target, args, kwargs)
        node.meta["grad_mode"] = torch.is_grad_enabled()
        return node

    def note_gradient(self, node: Node, tensor: torch.Tensor) -> None:
        """Autograd marks a result only after its op, so this is learned where it is used."""
        node.meta["requires_grad"] = True
        if node.meta.get("grad_mode") is False:
            if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
                raise UnreplayableError(CUSTOM_FUNCTION)
            if nodes.viewed(node) is None and "same" not in node.meta:
                raise UnreplayableError("it makes a tensor that requires a gradient")

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            node = self.node(value)
            self.used.add(id(value))
            if value.requires_grad and torch.is_grad_enabled():
                self.note_gradient(node, value)
            return node
        if isinstance(value, list | tuple):
            return [self._operand(member) for member in value]
        if isinstance(value, torch.Generator | torch.UntypedStorage):
            raise UnreplayableError(f"it gives an op a {type(value).__name__}")
        return value

    def _add_result(self, node: Node, value: Any, shared: list[torch.Tensor]) -> None:
        if isinstance(value, torch.Tensor):
            if any(value is tensor for tensor in shared):
                same = node.meta["same"] = self.node(value)
                self._describe(node, value, same.meta["memory"])
                if node.meta["val"] != same.meta["val"]:
                    raise UnreplayableError(f"{effects.op_name(node)} resizes a tensor")
            elif shared and _compat.is_alias(value, shared[0]):
                self._describe(node, value, self.node(shared[0]).meta["memory"])
            else:
                self._describe(node, value, nodes.new_memory())
            self.bind(value, node)
        elif isinstance(value, list | tuple):
            parts = [self.call(operator.getitem, (node, n)) for n in range(len(value))]
            for member, part in zip(value, parts, strict=True):
                if not isinstance(member, torch.Tensor | None):
                    part.meta["val"] = member
                self._add_result(part, member, shared)
            node.meta["val"] = [part.meta.get("val") for part in parts]

    def _describe(self, node: Node, tensor: torch.Tensor, memory: int) -> None:
        description = Description.of(tensor)
        if description.problem or tensor.is_quantized or tensor.is_conj():
            problem = description.problem or "a quantized or lazily conjugated tensor"
            raise UnreplayableError(f"it uses {problem}")
        node.meta.update(val=description, offset=tensor.storage_offset(), memory=memory)

    def _check_memory(self, node: Node, result: Any, args: Any) -> None:
        """An op that has no rule may hand an operand back, and its schema need not say so."""
        op = node.target
        if effects.op_name(node) in RULES or effects.may_give_view(op) or effects.writes(op):
            return
        results = result if isinstance(result, list | tuple) else [result]
        tensors = [[x for x in side if isinstance(x, torch.Tensor)] for side in (results, args)]
        if any(itertools.starmap(_compat.is_alias, itertools.product(*tensors))):
            raise UnreplayableError(f"{op} returns an operand's memory")

    def _add_literal(self, tensor: torch.Tensor) -> None:
        """Each call needs a copy of its own."""
        if tensor.dim() == 0 and not tensor.is_meta:
            options = {"dtype": tensor.dtype, "device": tensor.device}
            node = self.call(aten.full.default, ([], tensor.item()), options)
        else:
            constant = self.placeholder(kept := tensor.clone())
            self.constants[constant] = kept
            node = self.call(aten.clone.default, (constant,))
        self._add_result(node, tensor, [])

    def _add_view_in_place(self, op: Any, operands: tuple[Any, Any], tensor: torch.Tensor) -> None:
        """``matmul`` squeezes its own result so."""
        source, name = operands[0][0], _compat.base_name(op).removesuffix("_")
        view = getattr(getattr(aten, name, None), _compat.overload_name(op), None)
        is_input = nodes.root_of(source).op == "placeholder"
        if not effects.may_give_view(view) or name == "detach" or is_input:
            raise UnreplayableError(f"{op} changes a tensor's layout in place")
        node = self.call(view, *operands)
        self._describe(node, tensor, source.meta["memory"])
        self.bind(tensor, node)

    def _add_batch_norm(self, operands: Any, args: Any, results: Any) -> None:
        """In the forms that have rules, and that write nothing behind their schemas' backs."""
        *tensors, is_training, momentum, eps = operands
        if not is_training:
            node = self.call(nodes.BATCH_NORM_INFERENCE, (*tensors, momentum, eps))
            self._add_result(node, results[:3], [])
            return
        node = self.call(nodes.BATCH_NORM_TRAINING, operands)
        self._add_result(node, (*results[:3], *args[3:5]), [])
        for statistic, old in zip(args[3:5], tensors[3:], strict=True):
            write = self.call(aten.copy_.default, (old, self.node(statistic)))
            write.meta.update(same=old, is_unversioned=True, grad_mode=False)
            self._describe(write, statistic, old.meta["memory"])
            self.bind(statistic, write)


def _check(op: Any, args: Any, kwargs: Any) -> None:
    if not isinstance(op, _compat.OpOverload) or _compat.base_name(op) in _IMPURE:
        raise UnreplayableError(f"{op} is not known to be pure")
    if op.namespace != "aten" and str(op) not in RULES:
        raise UnreplayableError(f"{op} is not known to be pure")
    if op is aten.index.Tensor:
        if any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]):
            raise UnreplayableError(f"it indexes with a mask, so {_SHAPED_BY_VALUES}")
    elif torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None:
        raise UnreplayableError(f"it calls {_compat.base_name(op)}, and {_SHAPED_BY_VALUES}")
