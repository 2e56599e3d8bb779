"""One recorded call of a function given to ``fuse``, compiled forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_flatten, tree_unflatten

from ... import _report
from ..._frontend.effects import op_name, producer, shared_operands, writes, written_operands
from ..._frontend.rewrite import fuse_graph
from ..._frontend.rules import RULES, Role
from ..._options import Options
from ..codegen import add_region_call, generate, resolve_negation
from .recorder import Recorder, UnrecordableError, remove_simple_mutations


class Recording:
    def __init__(
        self, call: Callable[[list[torch.Tensor]], Any], tensors: list[torch.Tensor]
    ) -> None:
        # New objects keep a tensor that is passed twice from becoming one input.
        stand_ins = [t.detach().requires_grad_(t.requires_grad) for t in tensors]
        recorder = Recorder(stand_ins)
        torch.clear_autocast_cache()  # a cached cast of a weight would be taken for a constant
        self.example, self.structure = tree_flatten(recorder.run(lambda: call(stand_ins)))
        self.outputs = [recorder.node(value) for value in self.example]
        self.captured = recorder.inputs[len(tensors) :]
        self.graph = recorder.graph
        self.forward_nodes = list(self.graph.nodes)
        self.inputs = self.graph.find_nodes(op="placeholder")
        self.differentiable = [
            torch.is_grad_enabled() and isinstance(value, torch.Tensor) and value.requires_grad
            for value in self.example
        ]
        self.tangents: list[Node] = []
        self.gradients: list[Node | None] = []
        if any(self.differentiable):
            self._record_backward(recorder)
        self.written = _written_inputs(self.forward_nodes, self.inputs)
        self.steps = _steps(self.graph)
        self.overwritten = remove_simple_mutations(self.graph)
        if self.tangents and (
            self.overwritten or any(writes(n.target) for n in self.forward_nodes)
        ):
            raise UnrecordableError("it writes to an input or a view, and needs gradients")

    def _record_backward(self, recorder: Recorder) -> None:
        sources = list(recorder.inputs)
        results = [v for v, wanted in zip(self.example, self.differentiable, strict=True) if wanted]
        tangents = [torch.ones_like(result) for result in results]
        self.tangents = [recorder.node(tangent) for tangent in tangents]
        wanted = [source for source in sources if source.requires_grad]
        found = iter(
            recorder.run(lambda: torch.autograd.grad(results, wanted, tangents, allow_unused=True))
        )
        self.gradients = [recorder.node(next(found)) if s.requires_grad else None for s in sources]
        if len(recorder.inputs) > len(sources) + len(tangents):
            raise UnrecordableError("its backward uses a tensor that its forward does not")

    def compile(self, options: Options) -> Callable[[list[torch.Tensor]], Any]:
        """It takes all of ``inputs``, and holds neither the graph nor the example's tensors."""
        structure = self.structure
        results = [node for node in self.outputs if isinstance(node, Node)]
        # An input that was written to is returned as itself, as in eager.
        originals = {final: first for first, final in self.overwritten.items()}
        results = [originals.get(node, node) for node in results]
        others = {n: value for n, value in enumerate(self.outputs) if not isinstance(value, Node)}

        if self.tangents:
            run = self._with_autograd(results, options)
        else:
            graph = _extract(self.forward_nodes, self.inputs, results, self.overwritten)
            run = _compiled(graph, options)

        def call(tensors: list[torch.Tensor]) -> Any:
            values = run(tensors)
            if others:
                rest = iter(values)
                values = [
                    others[n] if n in others else next(rest) for n in range(structure.num_leaves)
                ]
            return values[0] if structure.is_leaf() else tree_unflatten(values, structure)

        return call

    def _with_autograd(self, results: list[Node], options: Options) -> Callable[..., Any]:
        saved = self._saved()
        forward = _compiled(_extract(self.forward_nodes, self.inputs, results + saved), options)
        nodes, inputs = list(self.graph.nodes), saved + self.tangents
        backward_graph = _extract(nodes, inputs, self.gradients, already_run=self.forward_nodes)
        backward = _compiled(backward_graph, options)
        flags = zip(self.differentiable, self.outputs, strict=True)
        differentiable = [flag for flag, output in flags if isinstance(output, Node)]
        layouts = [tangent.meta["val"].strides for tangent in self.tangents]
        count = len(results)

        class FusedFunction(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                values = forward(list(tensors))
                context.save_for_backward(*values[count:])
                # Autograd forbids writes to a view that a Function returns.
                given = [x if x._base is None else x.detach() for x in values[:count]]
                pairs = zip(given, differentiable, strict=True)
                context.mark_non_differentiable(*(value for value, flag in pairs if not flag))
                return tuple(given)

            @staticmethod
            @torch.autograd.function.once_differentiable
            def backward(context: Any, *given: torch.Tensor) -> tuple[Any, ...]:
                used = [t for t, flag in zip(given, differentiable, strict=True) if flag]
                inputs = [*context.saved_tensors, *map(_with_strides, used, layouts)]
                return tuple(backward(resolve_negation(inputs)))

        return lambda tensors: FusedFunction.apply(*tensors)

    def _saved(self) -> list[Node]:
        """What the backward needs of the forward, once all fusible work is done again."""
        in_forward = set(self.forward_nodes)
        needed = {node for node in self.gradients if node is not None}
        needed.update(n for n in self.graph.nodes if n not in in_forward and writes(n.target))
        saved = []
        for node in reversed(self.graph.nodes):
            if node not in needed:
                continue
            rule = RULES.get(op_name(producer(node)))
            # An input is cloned so that it may change before the backward.
            is_copy = op_name(node) == "aten.clone.default" and node.args[0] in self.inputs
            if node in in_forward and (rule is None or rule.role == Role.PRODUCT or is_copy):
                saved.append(node)
            else:
                needed.update(node.all_input_nodes)
        return saved


def _written_inputs(nodes: Sequence[Node], inputs: Sequence[Node]) -> set[int]:
    """The positions of those that are written to, themselves or through a view."""
    written: set[Node] = set()
    for node in reversed(nodes):
        written.update(written_operands(node))
        if node in written:
            written.update(shared_operands(node))
    return {position for position, node in enumerate(inputs) if node in written}


def _steps(graph: Graph) -> list[Any]:
    """The ops and their results' descriptions, which a number's form does not change."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return [(op_name(node).split(".")[:2], node.meta.get("val")) for node in calls]


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _extract(
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node | None],
    overwritten: dict[Node, Node] | None = None,
    already_run: Sequence[Node] = (),
) -> Graph:
    """A graph of the nodes that the outputs need, and of those with effects."""
    overwritten = overwritten or {}
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node, placeholder in copies.items():
        placeholder.meta.update(node.meta)
    needed, done = {*outputs, *overwritten.values()}, set(already_run)
    for node in reversed(nodes):
        has_effect = node.op == "call_function" and (writes(node.target) or node.is_impure())
        if node not in copies and (node in needed or (has_effect and node not in done)):
            needed.update([node, *node.all_input_nodes])
    for node in nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for target, value in overwritten.items():
        graph.call_function(torch.ops.aten.copy_.default, (copies[target], copies[value]))
    graph.output(map_aggregate(tuple(outputs), copies.get))  # type: ignore[arg-type]
    return graph


def _compiled(graph: Graph, options: Options) -> Callable[[list[Any]], Any]:
    declined = fuse_graph(graph, options, add_region_call, donate=True).declined
    source = generate(graph, None, inputs_are_guarded=False)
    _report.record(source.regions, declined)
    return source.load()
