"""Records the ATen ops of one eager run as an FX graph, for ``fuse``."""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..._compat import storage_identity
from ..._frontend.description import Description, describe
from ..._frontend.effects import is_random, is_view, op_name, writes
from ..._frontend.rules import RULES, Role
from ..._ir.dtypes import BOOL
from ..._ir.ops import OPS
from ..._targets import TARGETS

aten = torch.ops.aten

# These read a tensor's values without going through the dispatcher.
_DIRECT_READS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr")
_COMPARISONS = [op.name for op in OPS.values() if op.result is BOOL]


class UnrecordableError(Exception):
    """The function must run eagerly; the message says why."""


class DataDependentError(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"fuse() cannot record {what}: the function must not branch on a tensor's values, "
            "read them into Python, or make a shape from them. Use torch.where, or do that step "
            "outside the fused function."
        )


class _NoDirectReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _DIRECT_READS:
            raise DataDependentError(f"Tensor.{func.__name__}()")
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Leaves no trace: it skips writes to the caller's tensors, and rewinds random generators."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self.inputs: list[torch.Tensor] = []
        """Those given, then those that the function reached for by itself."""
        self._nodes = WeakTensorKeyDictionary()
        self._callers_memory: set[int] = set()
        self._cleanup = ExitStack()
        for tensor in inputs:
            self.node(tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it

    def run(self, function: Callable[[], Any]) -> Any:
        with self._cleanup, _NoDirectReads(), self:
            return function()

    def node(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._nodes:
            self._bind(value, self.graph.placeholder(f"input_{len(self.inputs)}"))
            self.inputs.append(value)
            self._callers_memory.add(storage_identity(value))
        return self._nodes[value]

    def _bind(self, value: Any, node: Node) -> None:
        if isinstance(value, torch.Tensor):
            node.meta["val"] = Description.of(value)
            self._nodes[value] = node
        elif isinstance(value, list | tuple):
            parts = [
                self.graph.call_function(operator.getitem, (node, n)) for n in range(len(value))
            ]
            for member, part in zip(value, parts, strict=True):
                self._bind(member, part)
            node.meta["val"] = [part.meta.get("val") for part in parts]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_data(func, args):
            is_read = func is aten._local_scalar_dense.default
            raise DataDependentError("bool(), float() or .item() of a tensor" if is_read else func)
        if func is aten.lift_fresh.default:
            func = aten.clone.default  # a literal, which each call needs its own copy of
        if is_random(func):
            self._rewind_later(kwargs.get("generator"))
        recorded = self.graph.call_function(func, *map_aggregate((args, kwargs), self.node))
        result = self._run_without_trace(func, args, kwargs)
        self._bind(result, recorded)
        return result

    def _run_without_trace(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not writes(func):
            return func(*args, **kwargs)
        originals = {}

        def stand_in(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if storage_identity(value) not in self._callers_memory:
                return value
            originals[copy := value.clone()] = value
            return copy

        args, kwargs = map_aggregate((args, kwargs), stand_in)
        result = func(*args, **kwargs)
        return originals.get(result, result) if isinstance(result, torch.Tensor) else result

    def _rewind_later(self, generator: torch.Generator | None) -> None:
        defaults = [torch.default_generator]
        for device_type in TARGETS:  # An accelerator's module lists them once it is in use.
            defaults += getattr(getattr(torch, device_type, None), "default_generators", ())
        for each in [generator] if generator else defaults:
            self._cleanup.callback(each.set_state, each.get_state())


def _depends_on_data(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


def remove_simple_mutations(graph: Graph) -> dict[Node, Node]:
    """Make in-place ops functional, where no view could observe the difference.

    Returns the final value of each input that was written to; the caller must copy it back.
    """
    owner: dict[Node, Node] = {}
    """For the result of an in-place op, the node that first held its memory."""
    chains: dict[Node, list[Node]] = {}
    observed: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
            continue
        first = owner.get(node.args[0], node.args[0])
        if _functional_form(node) is not None:
            owner[node] = first
            chains.setdefault(first, []).append(node)
        elif writes(node.target):
            observed.update([node, *(owner.get(arg, arg) for arg in node.all_input_nodes)])
        elif is_view(node):
            observed.add(node)
            if node.users:
                observed.add(first)
    finals = {}
    for first, chain in chains.items():
        if first not in observed:
            for node in chain:
                node.target = _functional_form(node)
            if first.op == "placeholder":
                finals[first] = chain[-1]
    return finals


def _functional_form(node: Node) -> Any:
    """The out-of-place op, if it surely gives the same dtype and strides."""
    if not writes(node.target):
        return None
    namespace, name, overload = op_name(node).split(".")
    rule = RULES.get(f"{namespace}.{name[:-1]}.{overload}")
    if not name.endswith("_") or rule is None or rule.role != Role.WORK:
        return None
    result, gives_bool = describe(node), name.startswith("logical") or name[:-1] in _COMPARISONS
    operands = [describe(operand) for operand in node.all_input_nodes]
    promotes = any(
        x.torch_dtype != result.torch_dtype and (x.shape or not result.shape) for x in operands
    )
    if gives_bool or promotes or result.problem or not result.is_dense:
        return None
    return getattr(getattr(aten, name[:-1]), overload)
