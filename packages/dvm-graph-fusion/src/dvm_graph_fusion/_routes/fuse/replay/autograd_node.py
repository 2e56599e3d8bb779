"""A segment as one node of autograd's graph, fused forward and backward."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .... import _compat
from ...._frontend import effects
from ...._frontend.channels_last import use_channels_last
from ...._frontend.description import Description
from ...._frontend.pooling_offsets import use_pooling_offsets
from ...._options import Options
from ..record.guards import picker
from .backward import Joint
from .saving import split
from .segment_code import fused_code
from .segments import Segment
from .unfused import by_autograd


class Differentiable:
    def __init__(self, segment: Segment, joint: Joint, options: Options) -> None:
        if options.channels_last is not False and not _writes_to_temporaries(joint):
            use_channels_last(joint.graph, everywhere=bool(options.channels_last))
        use_pooling_offsets(joint.graph, options.deny)
        is_visible = [node in segment.visible for node in (*segment.inputs, *segment.outputs)]
        halves = split(joint, len(segment.outputs), is_visible)
        self.segment = segment
        self.forward = fused_code(halves.forward, options)
        self.backward = fused_code(halves.backward, options, inputs_are_guarded=False)

        inputs = [node.meta for node in segment.inputs]
        is_number = [not isinstance(meta["val"], Description) for meta in inputs]
        numbers = {position for position, flag in enumerate(is_number) if flag}
        self.numbers = [
            (n, position) for n, position in enumerate(halves.saved) if position in numbers
        ]
        tensors = [position for position in halves.saved if position not in numbers]
        self.saved, self.saved_count = picker(tensors + halves.checked), len(tensors)
        self.origins = [
            node for node in halves.origins if isinstance(node.meta["val"], Description)
        ]
        self.layouts: list[Description] = [tangent.meta["val"] for tangent in joint.tangents]
        flags = [node in segment.differentiable for node in segment.outputs]
        self.with_tangents = picker([n for n, flag in enumerate(flags) if flag])
        self.without_tangents = picker([n for n, flag in enumerate(flags) if not flag])
        # An op with several results may tell a missing gradient from one of zeros, as `eigh` does.
        self.last_parts = picker(
            [
                n
                for n, node in enumerate(segment.outputs)
                if flags[n] and node.target is operator.getitem
            ]
        )
        self.cut_off = [
            position
            for position, node in enumerate(segment.inputs)
            if position not in numbers and node not in segment.differentiable
        ]
        self.exposed = [
            position
            for position, node in enumerate(segment.inputs)
            if node in segment.differentiable & segment.visible
            and not node.meta.get("is_persistent")
        ]

    def __call__(self, inputs: list[Any]) -> Sequence[torch.Tensor]:
        for position in self.cut_off:
            if inputs[position].requires_grad:
                inputs[position] = inputs[position].detach()
        _compat.set_grad_enabled(True)
        held = inputs.copy()
        for position in self.exposed:  # A later write would give the tensor itself another history.
            held[position] = torch.ops.aten._unsafe_view.default(
                held[position], held[position].shape
            )
        return Replayed.apply(self, held, *inputs)


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, code: Differentiable, held: list[Any], *inputs: Any
    ) -> tuple[torch.Tensor, ...]:
        context.code, context.inputs = code, held
        context.numbers = [(place, inputs[position]) for place, position in code.numbers]
        values, count = list(code.forward(list(inputs))), len(code.segment.outputs)
        # Autograd forbids writes to a view that a Function returns.
        values[:count] = [x.detach() if _compat.is_view(x) else x for x in values[:count]]
        context.save_for_backward(*code.saved([*inputs, *values]))
        context.mark_non_differentiable(*code.without_tangents(values))
        context.set_materialize_grads(False)
        return tuple(values[:count])

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        code: Differentiable = context.code
        inputs = list(context.saved_tensors) if code.origins else []
        tangents = code.with_tangents(given)
        with _compat.without_autocast(), contextlib.ExitStack() as ending:
            if not _compat.backward_keeps_graph():
                ending.callback(setattr, context, "inputs", None)
            if all(tangent is None for tangent in tangents):
                return (None,) * (2 + len(code.segment.inputs))
            is_partial = any(tangent is None for tangent in code.last_parts(given))
            if (
                is_partial
                or torch.is_grad_enabled()
                or _compat.is_transforming()
                or _has_odd_one(tangents)
            ):
                saved = dict(zip(code.origins, inputs, strict=True))
                return None, None, *by_autograd(code.segment, context.inputs, saved, given)
            del inputs[code.saved_count :]
            for place, number in context.numbers:
                inputs.insert(place, number)
            inputs += map(_laid_out, tangents, code.layouts)
            ending.close()  # Each saved value is then freed after its last use.
            context.maybe_clear_saved_tensors()
            with _compat.without_autocast():
                return None, None, *code.backward(inputs)


def _has_odd_one(tangents: Sequence[Any]) -> bool:
    return any(x is not None and not _compat.is_ordinary(x) for x in tangents)


def _laid_out(tangent: torch.Tensor | None, layout: Description) -> torch.Tensor:
    if tangent is not None and tangent.stride() == layout.strides:
        return tangent
    made = torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.torch_dtype, device=layout.device
    )
    return made.zero_() if tangent is None else made.copy_(tangent)


def _writes_to_temporaries(joint: Joint) -> bool:
    return any(effects.writes(n.target) and "commit" not in n.meta for n in joint.graph.nodes)
