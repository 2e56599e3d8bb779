"""What the fused backward cannot do, such as a second derivative, with the recorded ATen ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .... import _compat
from ...._frontend.pooling_offsets import as_recorded
from ..nodes import under_autograd
from .generators import Generators
from .segments import Segment

aten = torch.ops.aten

# These ops' gradients are made of their results. Where the user has that result, a second
# derivative must pass through it and its hooks, and not through the one that is computed again.
_FROM_RESULT: dict[Any, Callable[..., torch.Tensor]] = {
    aten.tanh.default: lambda grad, y, _: aten.tanh_backward(grad, y),
    aten.sigmoid.default: lambda grad, y, _: aten.sigmoid_backward(grad, y),
    aten.relu.default: lambda grad, y, _: aten.threshold_backward(grad, y, 0),
    aten.exp.default: lambda grad, y, _: grad * y.conj(),
    aten.expm1.default: lambda grad, y, _: grad * (y.conj() + 1),
    aten.sqrt.default: lambda grad, y, _: grad / (2 * y.conj()),
    aten.rsqrt.default: lambda grad, y, _: -0.5 * grad * y.conj() ** 3,
    aten.reciprocal.default: lambda grad, y, _: -grad * y.conj() ** 2,
    aten._softmax.default: lambda grad, y, x, dim, _: aten._softmax_backward_data(
        grad, y, dim, x.dtype
    ),
    aten._log_softmax.default: lambda grad, y, x, dim, _: aten._log_softmax_backward_data(
        grad, y, dim, x.dtype
    ),
}


def by_autograd(
    segment: Segment,
    inputs: Sequence[Any],
    saved: Mapping[Node, torch.Tensor],
    tangents: Sequence[torch.Tensor | None],
) -> list[torch.Tensor | None]:
    """The forward runs again to give autograd its graph, and each saved value is put in its place.

    All that a backward reads follows from those. So it does not matter that other numbers are
    drawn, or that an input which eager does not save has been written to since.
    """
    keeps_graph, values = torch.is_grad_enabled(), {}
    with torch.enable_grad(), Generators(segment.nodes).rewound():
        for node, value in zip(segment.inputs, inputs, strict=True):
            if node in saved and not saved[node].is_set_to(value):
                value = _holding(value.clone(), saved[node])
            # A gradient that is taken for the input itself would run the user's hooks on it.
            values[node] = value.view_as(value) if node in segment.differentiable else value
        for node in segment.nodes:
            if "commit" not in node.meta:
                _compat.set_grad_enabled(node in segment.differentiable)
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                value = under_autograd(node)(*args, **kwargs)
                if node in saved:
                    value = _holding(value, as_recorded(node, saved[node]))
                values[node] = value

    pairs = zip(segment.outputs, tangents, strict=True)
    given: list[tuple[Any, torch.Tensor]] = []
    for node, tangent in pairs:
        if tangent is None or node not in segment.differentiable:
            continue
        if node in segment.visible and node in saved and node.target in _FROM_RESULT:
            operand, *rest = map_arg(node.args, values.__getitem__)
            given.append((operand, _FROM_RESULT[node.target](tangent, saved[node], operand, *rest)))
        else:
            given.append((values[node], tangent))
    wanted = [node for node in segment.inputs if node in segment.differentiable]
    wanted = [node for node in wanted if values[node].requires_grad]  # It may be frozen by now.
    given = [(output, tangent) for output, tangent in given if output.requires_grad]
    if not (wanted and given):
        return [None] * len(inputs)
    found = torch.autograd.grad(
        [output for output, _ in given],
        [values[node] for node in wanted],
        [tangent for _, tangent in given],
        create_graph=keeps_graph,
        allow_unused=True,
    )
    return list(map(dict(zip(wanted, found, strict=True)).get, segment.inputs))


def _holding(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Unseen by autograd, so that an op which saved its own result gets the value too."""
    tensor.data.copy_(value.data)
    return tensor
