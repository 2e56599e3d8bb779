"""Linears and convolutions with constant weights, and the arithmetic that rebuilds them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .._ledger import DeclinedError
from .._weights.lending import source_of
from .._weights.recipes import Recipe, derive
from .affine import Step
from .frozen_graph import FrozenGraph, value_of

aten = torch.ops.aten

LAYER_OPS = (aten.mm.default, aten.addmm.default, aten.convolution.default)
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CHEAP_COPY_BYTES = 1 << 20
SHALLOW_LAYERS = 8


@dataclass(frozen=True)
class Layer:
    """``alpha * (input . weight) + beta * bias``. Channels are axis 1 of input and output.

    A linear's weight is (in, out), like that of a transposed convolution without a kernel.
    """

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    alpha: float = 1
    beta: float = 1
    geometry: tuple[Any, ...] = ()
    """A convolution's stride, padding, dilation, transposed, output padding and groups."""

    @property
    def is_conv(self) -> bool:
        return bool(self.geometry)

    @property
    def is_transposed(self) -> bool:
        return self.is_conv and self.geometry[3]

    @property
    def is_padded(self) -> bool:
        return self.is_conv and any(self.geometry[1])

    @property
    def groups(self) -> int:
        return self.geometry[5] if self.is_conv else 1

    @property
    def out_axis(self) -> int:
        """The weight's axis of output channels. The other of its first two is the input's."""
        return 0 if self.is_conv and not self.is_transposed else 1

    @property
    def width(self) -> int:
        return self._channels(self.out_axis)

    @property
    def input_width(self) -> int:
        return self._channels(1 - self.out_axis)

    def _channels(self, axis: int) -> int:
        return value_of(self.weight).shape[axis] * (self.groups if axis else 1)

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.weight).dtype

    @property
    def device(self) -> torch.device:
        return value_of(self.weight).device


def layers(frozen: FrozenGraph) -> list[Node]:
    return sorted(
        n for op in LAYER_OPS for n in frozen.graph.find_nodes(op="call_function", target=op)
    )


def as_layer(frozen: FrozenGraph, node: Node) -> Layer | None:
    """The node as a layer, if its weight is a constant. See ``check_bias`` for the bias."""
    args: Any = node.args
    if node.target is aten.mm.default:
        layer = Layer(node, args[0], args[1], None)
    elif node.target is aten.addmm.default:
        alpha: Any = node.kwargs.get("alpha", 1)
        beta: Any = node.kwargs.get("beta", 1)
        if not (isinstance(alpha, int | float) and isinstance(beta, int | float)):
            return None
        # A beta of zero ignores the bias, even where it is NaN.
        layer = Layer(node, args[1], args[2], args[0] if beta else None, alpha, beta)
    elif node.target is aten.convolution.default and len(args) == 9:
        layer = Layer(node, args[0], args[1], args[2], geometry=tuple(args[3:]))
    else:
        return None
    if layer.weight not in frozen.recipes or layer.input in frozen.recipes:
        return None
    weight = value_of(layer.weight)
    is_plain = weight.dtype in FLOAT_TYPES and weight.layout == torch.strided and weight.numel()
    return layer if is_plain and value_of(node).dtype == weight.dtype else None


def check_bias(frozen: FrozenGraph, layer: Layer) -> None:
    if layer.bias is None:
        return
    if layer.bias not in frozen.recipes:
        raise DeclinedError("the bias is not a constant")
    if any(size != 1 for size in value_of(layer.bias).shape[:-1]):
        raise DeclinedError("the bias differs between rows")


def copy_cost(frozen: FrozenGraph, layer: Layer) -> str | None:
    """Why changing the weight is not worth a small gain, if it is not."""
    if frozen.shares_weights and source_of(frozen.recipes[layer.weight]):
        return "it would hold a copy of a weight, and share_weights is on"
    weight = value_of(layer.weight)
    if weight.numel() * weight.element_size() <= CHEAP_COPY_BYTES:
        return None
    siblings = [user for user in layer.input.users if user.target in LAYER_OPS]
    merging = frozen.options.merge_convs if layer.is_conv else frozen.options.merge_linears
    is_copied_anyway = len(siblings) > 1 and merging is not False
    if is_copied_anyway or frozen.recipes[layer.weight].function is _rounded:
        return None
    return "it would hold a second copy of a large weight"


def rounding_cost(frozen: FrozenGraph, layer: Layer, steps: Sequence[Step] = ()) -> str | None:
    """Why folding these steps, or anything if none is given, would cost too much accuracy.

    A weight's rounding error is the same at every position, so it builds up from layer to layer
    where that of the activations averages out. It doubles the error of a bfloat16 ResNet-50.
    """
    if layer.dtype != torch.bfloat16 or (steps and all(map(_is_power_of_two, steps))):
        return None
    only_adds_bias = [(s.kind, s.gain, s.weight) for s in steps] == [("add", 1, 1)]
    if (only_adds_bias and not layer.bias) or len(layers(frozen)) <= SHALLOW_LAYERS:
        return None
    return "rounding a deep model's bfloat16 weights again would cost accuracy"


def _is_power_of_two(step: Step) -> bool:
    if step.kind == "add" or isinstance(step.constant, Recipe):
        return False
    return abs(math.frexp(step.constant)[0]) == 0.5


def exact_weight(frozen: FrozenGraph, layer: Layer) -> Recipe:
    """``alpha * weight`` in float32 or better, as it was before any earlier fold rounded it."""
    return derive(_widened, _unrounded(frozen.recipes[layer.weight]), layer.alpha)


def exact_bias(frozen: FrozenGraph, layer: Layer) -> Recipe:
    """``beta * bias`` as one float64 per output channel."""
    bias = _unrounded(frozen.recipes[layer.bias]) if layer.bias else None
    return derive(_bias_vector, bias, layer.beta, layer.width, layer.device)


def _unrounded(recipe: Recipe) -> Recipe:
    return recipe.args[0] if recipe.function is _rounded else recipe


def rescale_outputs(
    frozen: FrozenGraph, layer: Layer, scale: Recipe | None, shift: Recipe | None
) -> Node:
    """Replace the layer by ``layer * scale + shift``."""
    weight, bias = exact_weight(frozen, layer), exact_bias(frozen, layer)
    if scale:
        weight = derive(scale_channels, weight, scale, layer.out_axis, layer.groups)
        bias = derive(torch.mul, bias, scale)
    if shift:
        bias = derive(torch.add, bias, shift)
    parts = round_parts(
        frozen, layer, weight if scale else None, bias if shift or layer.bias else None
    )
    node = emit(frozen, layer, parts)
    frozen.replace(layer.node, node)
    return node


def round_parts(
    frozen: FrozenGraph, layer: Layer, weight: Recipe | None, bias: Recipe | None
) -> list[Recipe]:
    """The weight, and the bias if any, in the layer's dtype. No weight means the present one."""
    if weight is None and layer.alpha == 1:
        parts = [frozen.recipes[layer.weight]]
    else:
        order = value_of(layer.weight).dim_order()
        exact = weight or exact_weight(frozen, layer)
        parts = [derive(_rounded, exact, layer.dtype, order, layer.out_axis)]
    if bias:
        parts.append(derive(_rounded, bias, layer.dtype, (0,), None))
    return parts


def emit(frozen: FrozenGraph, layer: Layer, parts: Sequence[Recipe]) -> Node:
    """Add a layer like this one in front of it, with a new weight and perhaps a bias."""
    weight, bias = [*frozen.constants(parts), None][:2]
    if layer.is_conv:
        op, args = aten.convolution.default, (layer.input, weight, bias, *layer.geometry)
    elif bias is None:
        op, args = aten.mm.default, (layer.input, weight)
    else:
        op, args = aten.addmm.default, (bias, layer.input, weight)
    node = frozen.call(layer.node, op, *args)
    node.meta["original_aten"] = op
    return node


def scale_channels(
    weight: torch.Tensor, scale: torch.Tensor, axis: int, groups: int
) -> torch.Tensor:
    """Multiply by one factor per channel. Axis 1 holds the channels of one group only."""
    if axis == 0:
        factors = scale[:, None]
    else:
        factors = scale.view(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
    factors = factors.to(weight.dtype)
    return weight * factors.view(*factors.shape, *[1] * (weight.dim() - 2))


def _widened(weight: torch.Tensor, alpha: float) -> torch.Tensor:
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return weight if alpha == 1 else weight * alpha


def _bias_vector(
    bias: torch.Tensor | None, beta: float, width: int, device: torch.device
) -> torch.Tensor:
    if bias is None:
        return torch.zeros(width, dtype=torch.float64, device=device)
    return bias.double().reshape(-1).expand(width) * beta


def _rounded(
    exact: torch.Tensor, dtype: torch.dtype, order: tuple[int, ...], out_axis: int | None
) -> torch.Tensor:
    """The one rounding of a folded value. It declines what the dtype cannot hold."""
    result = torch.empty_permuted(exact.shape, order, dtype=dtype, device=exact.device).copy_(exact)
    if not (result.amax().isfinite() and result.amin().isfinite()):
        raise DeclinedError(f"the folded constants are not finite in {dtype}")
    if dtype == torch.float16 and out_axis is not None:
        others = [axis for axis in range(exact.dim()) if axis != out_axis]
        size, error = exact.abs().amax(others), (result - exact).abs().amax(others)
        if (error > size * torch.finfo(dtype).eps).any():
            raise DeclinedError("the folded weights are too small for torch.float16")
    return result
