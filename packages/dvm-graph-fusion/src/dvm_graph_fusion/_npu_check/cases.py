"""What the check runs: every op and dtype of Ascend's rules, every kind of load, a few models."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
NUMERIC = (*FLOATS, torch.int32, torch.int64)
ALL = (*NUMERIC, torch.bool)

ROWS, COLUMNS, INNER = 24, 40, 32
MATRIX = (ROWS, COLUMNS)

Shapes = tuple[tuple[int, ...], ...]


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    shapes: Shapes = (MATRIX,)
    positive: bool = False
    dynamic: bool = False
    result: torch.dtype | None = None
    """Where a cast's result is of a dtype that not every chip has."""

    def arguments(self, dtype: torch.dtype, device: Any, extra_rows: int = 0) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for shape in self.shapes:
            shape = tuple(size + extra_rows if size == ROWS else size for size in shape)
            values = torch.randn(shape, generator=generator) * 2
            if self.positive:
                values = values.abs() + 0.25
            tensors.append((values > 0 if dtype == torch.bool else values.to(dtype)).to(device))
        return tensors


def _gradient(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda grad, x: function(grad, x, **options)


def _pointwise() -> Iterator[Case]:
    pair = (MATRIX, (COLUMNS,))
    for name in ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge"):
        yield Case(name, getattr(operator, name), NUMERIC, pair)
    yield Case("mul", operator.mul, (*FLOATS, torch.int32), pair)
    yield Case("where", lambda a, b: torch.where(a > 0, a, b), NUMERIC, pair)
    for name in ("div", "pow"):
        yield Case(name, _named(name), shapes=pair, positive=True)
    for name in ("maximum", "minimum"):
        yield Case(name, _named(name), shapes=pair)
    for name in ("logical_and", "logical_or", "logical_xor"):
        yield Case(name, _named(name), (torch.bool,), pair)
    yield Case("logical_not", _named("logical_not"), (torch.bool,))
    for name in ("sqrt", "rsqrt", "log", "reciprocal"):
        yield Case(name, _named(name), positive=True)
    for name in ("abs", "exp", "neg", "relu", "sigmoid", "floor", "ceil", "trunc", "round"):
        yield Case(name, _named(name))
    yield Case("silu", lambda x: functional.silu(x))
    yield Case("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh"))
    aten, both = torch.ops.aten, (MATRIX, MATRIX)
    yield Case("silu_backward", _gradient(aten.silu_backward), shapes=both)
    yield Case("gelu_tanh_backward", _gradient(aten.gelu_backward, approximate="tanh"), shapes=both)
    yield Case("isfinite", lambda x: torch.isfinite(x.relu().log()))
    yield Case("nan_in_maximum", lambda a, b: torch.maximum(a.log(), b), shapes=pair)
    yield Case("negative_base", lambda a, b: a ** b.round(), (torch.float32,), pair)
    yield Case("promotion", lambda a, b: a + b.float(), (*HALVES, torch.int32), pair)
    for dtype in ALL:
        others = tuple(other for other in ALL if other != dtype)
        name = f"to_{str(dtype).removeprefix('torch.')}"
        yield Case(name, _cast_to(dtype), others, result=dtype)


def _named(name: str) -> Callable[..., Any]:
    return lambda *operands: getattr(torch, name)(*operands)


def _cast_to(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda x: x.to(dtype)


def _reductions() -> Iterator[Case]:
    yield Case("sum", lambda x: x.sum(1))
    yield Case("sum_of_columns", lambda x: x.sum(0))
    yield Case("sum_of_all", lambda x: x.sum(), shapes=((300, 500),), positive=True)
    yield Case("amax", lambda x: x.amax(1))
    yield Case("amin", lambda x: x.amin(1))
    yield Case("std", lambda x: x.std(1))
    yield Case("softmax", lambda x: torch.softmax(x, -1))
    yield Case("layer_norm", lambda x: torch.native_layer_norm(x, (COLUMNS,), None, None, 1e-5)[0])


def _products() -> Iterator[Case]:
    left, right = (ROWS, INNER), (INNER, COLUMNS)
    for swap_left, swap_right in itertools.product((False, True), repeat=2):
        name = f"mm_{'nt'[swap_left]}{'nt'[swap_right]}"
        shapes = (left[::-1] if swap_left else left, right[::-1] if swap_right else right)
        yield Case(name, _product(swap_left, swap_right), HALVES, shapes)
    yield Case("bmm", lambda a, b: torch.bmm(a, b).relu(), HALVES, ((3, *left), (3, *right)))
    yield Case("matmul", lambda a, b: (a @ b).relu(), HALVES, ((3, *left), right))
    yield Case("batched_matmul", lambda a, b: (a @ b.mT).relu(), HALVES, ((2, 3, *left),) * 2)
    yield Case("addmm", _linear, HALVES, ((3, *left), right[::-1], (COLUMNS,)))
    yield Case("dynamic_addmm", _linear, HALVES, (left, right[::-1], (COLUMNS,)), dynamic=True)


def _product(swap_left: bool, swap_right: bool) -> Callable[..., Any]:
    return lambda a, b: torch.mm(a.T if swap_left else a, b.T if swap_right else b).relu()


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight, bias).relu()


def _layouts() -> Iterator[Case]:
    yield Case("strided", lambda x: x[::2, 3:35].abs())
    yield Case("strided_columns", lambda x: x[:, ::2].abs())
    yield Case("transposed", lambda x: x.T.abs())
    yield Case("expanded", lambda x: x.expand(MATRIX).abs(), shapes=((ROWS, 1),))
    yield Case("reshaped", lambda x: x.sum(1).view(4, 6).amax(0), (torch.float32,))
    yield Case("dynamic", lambda x: x.mean(0) - x / x.shape[0], (torch.float32,), dynamic=True)
    yield Case("dynamic_strided", lambda x: x[:, 3:35].abs(), dynamic=True)


CASES = (*_pointwise(), *_reductions(), *_products(), *_layouts())


class _GatedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(INNER)
        self.up, self.down = nn.Linear(INNER, 4 * INNER), nn.Linear(2 * INNER, INNER)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(INNER, 3 * INNER)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).chunk(3, -1)
        return (query.bmm(key.mT) * INNER**-0.5).softmax(-1).bmm(value) + x


def _convolution() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.GroupNorm(2, 8), nn.SiLU())


class Model(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype


MODELS = (
    Model("gated_block", _GatedBlock, (3, ROWS, INNER), torch.float16),
    Model("attention", _Attention, (3, ROWS, INNER), torch.bfloat16),
    Model("convolution", _convolution, (4, 3, 12, 12), torch.float32),
)
