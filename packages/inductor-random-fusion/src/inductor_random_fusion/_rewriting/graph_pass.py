"""The graph pass: plans each random op, groups the reservations, and chains them in order."""

import itertools
import operator
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from .. import _compat
from .._ledger import LEDGER
from .._options import Options
from .._planning.common import Declined, Plan, check_fusible
from .._planning.eager import plan_eager
from .._planning.portable import plan_portable
from .._planning.requests import (
    Request,
    arguments,
    describe,
    example,
    family,
    nested_draws,
    uses_generator,
)
from .._runtime import operators
from . import replacements
from .builder import Builder
from .partitioning import first_tangent, in_backward, pin_to_phase, untagged_backward_nodes

CHAINED = "random_fusion_chained"


@dataclass(frozen=True)
class _Step:
    """One use of a generator. Without a plan ATen draws; without a request the op also stays."""

    node: Node
    request: Request | None = None
    plan: Plan | None = None


def replace_random_ops(graph: Graph, options: Options) -> int:
    chains: defaultdict[tuple[torch.device, bool], list[_Step]] = defaultdict(list)
    count, untagged = 0, untagged_backward_nodes(graph)
    for node in list(graph.nodes):
        if not _is_new_draw(node):
            continue
        count += 1
        if node in untagged:
            node.meta["partitioner_tag"] = "is_backward"
        if family(node.target) == "native_dropout" and replacements.substitute_constant_dropout(
            node
        ):
            continue
        step = _plan(node, options)
        for device in _devices(node):
            chains[device, in_backward(node)].append(step)
    for (device, backward), steps in chains.items():
        after = first_tangent(graph) if backward else None
        for group in _grouped(steps, options):
            after = (_emit_fused if group[0].plan else _emit_aten)(group, device, after)
    return count


def _is_new_draw(node: Node) -> bool:
    ours = getattr(node.target, "namespace", None) == operators.NAMESPACE
    return not ours and not node.meta.get(CHAINED) and uses_generator(node) and bool(_devices(node))


def _devices(node: Node) -> list[torch.device]:
    if isinstance(node.target, _compat.HigherOrderOperator):
        return list(dict.fromkeys(itertools.chain(*map(_devices, nested_draws(node)))))
    results = (v for v in _compat.tree_leaves(example(node)) if isinstance(v, torch.Tensor))
    return [result.device for result in itertools.islice(results, 1)]


def _plan(node: Node, options: Options) -> _Step:
    name, request = str(node.target), describe(node)
    try:
        if request is None:
            raise Declined("this op has no fused form")
        check_fusible(request)
        _check_tensor_parameters(node, request)
        plan = (plan_eager if options.stream == "eager" else plan_portable)(request)
    except Declined as reason:
        LEDGER.declined(name, str(reason))
        return _Step(node, request)
    LEDGER.applied(name, f"{options.stream} stream on {request.device.type}")
    return _Step(node, request, plan)


def _check_tensor_parameters(node: Node, request: Request) -> None:
    for name in filter(None, request.tensors):
        tensor = example(arguments(node)[name])
        sizes = zip(reversed(tensor.shape), reversed(request.size), strict=False)
        fits = tensor.ndim <= len(request.size) and all(
            _compat.guard_or_false(ours == theirs) or _compat.guard_or_false(ours == 1)
            for ours, theirs in sizes
        )
        if not (fits and tensor.is_floating_point() and tensor.device == request.device):
            raise Declined(f"the shape, dtype or device of {name} does not suit the result")


def _grouped(steps: list[_Step], options: Options) -> list[list[_Step]]:
    """Gather the draws that share a reservation; each of ATen's draws is a group of one.

    Only ATen knows how far its draws move the generator, so in the eager stream one of them
    ends a reservation. Portable positions need not leave room for them.
    """
    groups: list[list[_Step]] = []
    shared: list[_Step] = []
    for step in steps:
        if step.plan:
            if not shared:
                groups.append(shared)
            shared.append(step)
        else:
            groups.append([step])
            if options.stream == "eager":
                shared = []
    return groups


def _emit_fused(group: list[_Step], device: torch.device, after: Node | None) -> Node:
    counts = [step.plan.positions for step in group if step.plan]
    reservation = Builder(group[0].node).call(operators.reserve, after, sum(counts), str(device))
    pin_to_phase(reservation)
    for step, slot in zip(group, itertools.accumulate(counts, initial=0), strict=False):
        assert step.request and step.plan
        drawn = replacements.fused_draw(step.node, step.request, step.plan, reservation, slot)
        replacements.substitute(step.node, step.request, drawn)
    return reservation


def _emit_aten(group: list[_Step], device: torch.device, after: Node | None) -> Node | None:
    (step,) = group
    if step.request:
        drawn = replacements.aten_draw(step.node, step.request, after)
        replacements.substitute(step.node, step.request, drawn)
    else:
        drawn = step.node
        _make_wait(drawn, after)
    drawn.meta[CHAINED] = True
    if device.type == "meta":  # It has no generator.
        return None
    build, result = Builder(drawn, anchor=drawn.next), drawn
    if not isinstance(example(drawn), torch.Tensor):
        first = next(i for i, v in enumerate(example(drawn)) if isinstance(v, torch.Tensor))
        result = build.call(operator.getitem, drawn, first)
    token = build.call(operators.done, result, str(device))
    pin_to_phase(token)
    # Inside a checkpoint, the partitioner replays a seeded op from a saved generator state.
    if not _compat.must_recompute(drawn):
        pin_to_phase(drawn)
    return token


def _make_wait(node: Node, after: Node | None) -> None:
    """Order the op, and fix the layout of its first operand, which may order its draws."""
    for operand in node.all_input_nodes:
        value = operand.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            node.replace_input_with(operand, Builder(node).call(operators.wait, operand, after))
            return
