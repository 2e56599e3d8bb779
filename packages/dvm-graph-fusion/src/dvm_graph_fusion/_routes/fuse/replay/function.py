"""A segment as one node of autograd's graph, fused forward and backward."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from .... import _compat
from ...._frontend import effects
from ...._frontend.channels_last import use_channels_last
from ...._frontend.description import Description
from ...._options import Options
from ..record.guards import picker
from .backward import Joint
from .code import fused_code
from .generators import Generators
from .saving import split
from .segments import Segment


class Differentiable:
    def __init__(self, segment: Segment, joint: Joint, options: Options) -> None:
        if options.channels_last is not False and not _writes_to_temporaries(joint):
            use_channels_last(joint.graph, everywhere=bool(options.channels_last))
        is_visible = [node in segment.visible for node in (*segment.inputs, *segment.outputs)]
        halves = split(joint, len(segment.outputs), is_visible)
        self.segment, self.generators = segment, Generators(segment.nodes)
        self.forward = fused_code(halves.forward, options)
        self.backward = fused_code(halves.backward, options, inputs_are_guarded=False)

        inputs = [node.meta for node in segment.inputs]
        is_number = [not isinstance(meta["val"], Description) for meta in inputs]
        numbers = {position for position, flag in enumerate(is_number) if flag}
        self.numbers = [(n, position) for n, position in enumerate(halves.saved) if position in numbers]
        tensors = [position for position in halves.saved if position not in numbers]
        self.saved, self.saved_count = picker(tensors + halves.checked), len(tensors)
        self.layouts: list[Description] = [tangent.meta["val"] for tangent in joint.tangents]
        flags = [node in segment.differentiable for node in segment.outputs]
        self.with_tangents = picker([n for n, flag in enumerate(flags) if flag])
        self.without_tangents = picker([n for n, flag in enumerate(flags) if not flag])
        self.cut_off = [
            position
            for position, node in enumerate(segment.inputs)
            if position not in numbers and node not in segment.differentiable
        ]
        self.versioned = picker(
            [n for n, meta in enumerate(inputs) if n not in numbers and "is_written" not in meta]
        )

    def __call__(self, inputs: list[Any]) -> Sequence[torch.Tensor]:
        for position in self.cut_off:
            if inputs[position].requires_grad:
                inputs[position] = inputs[position].detach()
        torch._C._set_grad_enabled(True)
        return Replayed.apply(self, *inputs)

    def versions(self, inputs: Sequence[Any]) -> list[int]:
        return [0 if x.is_inference() else x._version for x in self.versioned(inputs)]

    def by_autograd(self, context: Any, tangents: Sequence[Any]) -> list[torch.Tensor | None]:
        """What the fused backward cannot do: the recorded ops run again, under autograd."""
        segment, keeps_graph = self.segment, torch.is_grad_enabled()
        if self.versions(context.inputs) != context.versions:
            raise RuntimeError(
                "an input of a call that fuse() replayed has been modified by an inplace operation. "
                "A second derivative, or a backward that is transformed, needs all of them unchanged."
            )
        with torch.enable_grad(), self.generators.rewound():
            self.generators.restore(context.random_states)
            # A gradient that is taken for the input itself would run the user's hooks on it.
            values = {
                node: value.view_as(value) if node in segment.differentiable else value
                for node, value in zip(segment.inputs, context.inputs, strict=True)
            }
            for node in segment.nodes:
                if "commit" not in node.meta:
                    torch._C._set_grad_enabled(node in segment.differentiable)
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        pairs = zip(self.with_tangents(segment.outputs), tangents, strict=True)
        given = {values[node]: tangent for node, tangent in pairs if tangent is not None}
        wanted = [node for node in segment.inputs if node in segment.differentiable]
        found = torch.autograd.grad(
            list(given),
            [values[node] for node in wanted],
            list(given.values()),
            create_graph=keeps_graph,
            allow_unused=True,
        )
        return list(map(dict(zip(wanted, found, strict=True)).get, segment.inputs))


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, code: Differentiable, *inputs: Any) -> tuple[torch.Tensor, ...]:
        context.code, context.inputs = code, inputs
        context.versions, context.random_states = code.versions(inputs), code.generators.states()
        values, count = list(code.forward(list(inputs))), len(code.segment.outputs)
        # Autograd forbids writes to a view that a Function returns.
        values[:count] = [x.detach() if x._is_view() else x for x in values[:count]]
        context.save_for_backward(*code.saved([*inputs, *values]))
        context.mark_non_differentiable(*code.without_tangents(values))
        context.set_materialize_grads(False)
        return tuple(values[:count])

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        code: Differentiable = context.code
        inputs = list(context.saved_tensors[: code.saved_count])
        tangents = code.with_tangents(given)
        with _compat.without_autocast(), contextlib.ExitStack() as ending:
            if not _compat.backward_keeps_graph():
                ending.callback(setattr, context, "inputs", None)
            if all(tangent is None for tangent in tangents):
                return (None,) * (1 + len(code.segment.inputs))
            if torch.is_grad_enabled() or _compat.is_transforming() or _has_odd_one(tangents):
                return None, *code.by_autograd(context, tangents)
            for place, position in code.numbers:
                inputs.insert(place, context.inputs[position])
            inputs += map(_laid_out, tangents, code.layouts)
            ending.close()  # Each saved value is then freed after its last use.
            context.maybe_clear_saved_tensors()
            with _compat.without_autocast():
                return None, *code.backward(inputs)


def _has_odd_one(tangents: Sequence[Any]) -> bool:
    return any(x is not None and not _compat.is_ordinary(x) for x in tangents)


def _laid_out(tangent: torch.Tensor | None, layout: Description) -> torch.Tensor:
    if tangent is not None and tangent.stride() == layout.strides:
        return tangent
    made = torch.empty_strided(layout.shape, layout.strides, dtype=layout.torch_dtype, device=layout.device)
    return made.zero_() if tangent is None else made.copy_(tangent)


def _writes_to_temporaries(joint: Joint) -> bool:
    return any(effects.writes(n.target) and "commit" not in n.meta for n in joint.graph.nodes)
