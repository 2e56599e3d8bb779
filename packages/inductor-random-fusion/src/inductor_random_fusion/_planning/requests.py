"""Reads a random op of a graph as what eager would do: fill a tensor of a given layout."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _compat
from .._draws.recipe import Int

_FACTORIES = {
    "rand": "uniform_",
    "rand_like": "uniform_",
    "randn": "normal_",
    "randn_like": "normal_",
    "randint": "random_",
    "randint_like": "random_",
    "randperm": "randperm",
}

# The names of their real parameters.
_FILLS = {
    "uniform": ("from", "to"),
    "normal": ("mean", "std"),
    "bernoulli": ("p",),
    "exponential": ("lambd",),
    "cauchy": ("median", "sigma"),
    "log_normal": ("mean", "std"),
    "geometric": ("p",),
}


@dataclass(frozen=True)
class Request:
    method: str
    """A way to draw that ``draw_with_aten`` knows."""
    size: tuple[Int, ...]
    stride: tuple[Int, ...]
    dtype: torch.dtype
    device: torch.device
    reals: tuple[float, ...] = ()
    integers: tuple[Int, ...] = ()
    tensors: tuple[str | None, str | None] = (None, None)
    """The op's arguments that are tensors in the place of the first and second real."""
    pin_memory: bool = False

    @property
    def numel(self) -> Int:
        return math.prod(self.size)

    @property
    def overlaps(self) -> bool:
        known, dimensions = _compat.guard_or_false, zip(self.size, self.stride, strict=True)
        return any(known(step == 0) and known(length > 1) for length, step in dimensions)


def family(op: Any) -> str:
    """An ATen op's name without its overload or its mark of being in place; else nothing."""
    if not isinstance(op, _compat.OpOverload) or op.namespace != "aten":
        return ""
    return op.overloadpacket.__name__.removesuffix("_functional").removesuffix("_")


def is_described(op: Any) -> bool:
    return family(op) in {*_FACTORIES, *_FILLS, "native_dropout"}


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults."""
    declared = _compat.schema_of(node.target).arguments
    given = {argument.name: value for argument, value in zip(declared, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | node.kwargs


def is_in_place(node: Node) -> bool:
    return bool(_compat.schema_of(node.target).is_mutable)


def example(argument: Any) -> Any:
    if not isinstance(argument, Node):
        return argument
    if "val" not in argument.meta:
        raise ValueError(
            f"node {argument.name} has no meta['val']; trace the graph with make_fx or torch.export"
        )
    return argument.meta["val"]


def written_as(node: Node) -> str | None:
    """The name of the call in the user's code that this node came from, if that is known."""
    if not node.meta.get("source_fn_stack"):
        return None
    source = node.meta["source_fn_stack"][-1][1]
    return str(getattr(source, "__name__", source)).partition(".")[0]


def uses_generator(node: Node) -> bool:
    """Whether running this node moves a default generator."""
    if node.op != "call_function":
        return False
    if isinstance(node.target, _compat.HigherOrderOperator):
        return bool(nested_draws(node))
    if not isinstance(node.target, _compat.OpOverload):
        return False
    op: Any = node.target
    if torch.Tag.nondeterministic_seeded not in op.tags or "_backward" in op.name():
        return False
    given = arguments(node)
    switched_off = given.get("training") is False or given.get("dropout_p") == 0
    return not switched_off and given.get("generator") is None


def nested_draws(node: Node) -> list[Node]:
    """The random ops in the subgraphs that a node runs."""
    owner = node.graph.owning_module
    attributes = (arg.target for arg in node.all_input_nodes if arg.op == "get_attr")
    subgraphs = (getattr(owner, str(name), None) for name in attributes)
    return [
        inner
        for subgraph in subgraphs
        if isinstance(subgraph, GraphModule)
        for inner in subgraph.graph.nodes
        if uses_generator(inner)
    ]


def _filling(method: str, tensor: torch.Tensor, **fields: Any) -> Request:
    return Request(
        method, tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, **fields
    )


def _row_major(request: Request) -> Request:
    return replace(request, stride=tuple(_compat.contiguous_strides(request.size)))


def describe(node: Node) -> Request | None:
    """Return nothing for an op that is not a plain fill, which then stays as it is."""
    request = _describe(node) if is_described(node.target) else None
    if request and request.overlaps and request.method != "dropout" and not is_in_place(node):
        return _row_major(request)  # An expanded operand gives only its shape, as under vmap.
    return request


def _describe(node: Node) -> Request | None:
    name, result = family(node.target), example(node)
    given = {key: example(value) for key, value in arguments(node).items()}
    if "out" in given or "names" in given or given.get("layout") not in (None, torch.strided):
        return None
    if name == "native_dropout":
        source = given["input"]
        return _filling("dropout", source, reals=(given["p"],), integers=(source.storage_offset(),))
    pin_memory = bool(given.get("pin_memory"))
    if name in _FACTORIES:
        request = _filling(_FACTORIES[name], result, pin_memory=pin_memory)
        if request.method != "random_":
            return request if name == "randperm" else replace(request, reals=(0.0, 1.0))
        if isinstance(given["high"], torch.Tensor):
            return None
        return replace(request, integers=(given.get("low", 0), given["high"]))
    if name == "bernoulli":
        return _describe_bernoulli(node, given, result)
    parameters = {key: given[key] for key in _FILLS[name]}
    tensors = [
        key if isinstance(value, torch.Tensor) else None for key, value in parameters.items()
    ]
    reals = tuple(0.0 if key in tensors else float(value) for key, value in parameters.items())
    if any(tensors):
        return _row_major(_filling("normal", result, reals=reals, tensors=tuple(tensors)))
    return _filling(f"{name}_", given.get("self", result), reals=reals, pin_memory=pin_memory)


def _describe_bernoulli(node: Node, given: dict[str, Any], result: torch.Tensor) -> Request:
    if "p" not in given:
        return _row_major(_filling("bernoulli_", result, tensors=("self", None)))
    if isinstance(given["p"], torch.Tensor):
        return _filling("bernoulli_", given["self"], tensors=("p", None))
    request = _filling("bernoulli_", given["self"], reals=(float(given["p"]),))
    # Functionalisation gives x.bernoulli_(p), which fills in x's order, the op of
    # torch.bernoulli(x, p), which fills in row-major order.
    in_place = is_in_place(node) or written_as(node) not in (None, "bernoulli")
    return request if in_place else _row_major(request)
