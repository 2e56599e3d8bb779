"""Makes the calls to DVM's builder for one stage of a plan.

Builder methods get positional arguments only, since torch_npu may have wrapped them that way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType
from ..._ir.ops import REDUCTIONS
from ..._ir.program import Value
from ..._ir.sizes import Shape, Size, evaluate
from .ops import NATIVE
from .plan import Load, NumberReader, Plan
from .simplify import padded
from .stages import Input, Stage

# select takes no numbers. pow turns a number base into exp(x log base), which needs base > 0.
_TENSOR_OPERANDS_ONLY = ("where", "pow", "and", "or")


class Kernel(NamedTuple):
    launch: Any
    """The builder's kernel. It takes the stage's inputs, then the numbers."""
    numbers: tuple[NumberReader, ...]


class _Held(NamedTuple):
    """A builder's value. Its shape broadcasts to that of the value that it stands for."""

    handle: Any
    shape: Shape


def emit(
    dvm: Any,
    plan: Plan,
    stage: Stage,
    inputs: Sequence[tuple[torch.Tensor, Load]],
    fixed_args: Sequence[Any] | None,
) -> Kernel:
    """A static kernel for the sizes and numbers in ``fixed_args``, or a dynamic one for None."""
    return _Emitter(dvm, plan, fixed_args).run(stage, inputs)


class _Emitter:
    def __init__(self, dvm: Any, plan: Plan, fixed_args: Sequence[Any] | None) -> None:
        self.plan, self.values, self.fixed_args = plan, plan.values, fixed_args
        self.kernel = dvm.DynGraphSplitKernel() if fixed_args is None else dvm.GraphSplitKernel()
        self.dtype: Callable[[DType], Any] = lambda dtype: getattr(dvm.DataType, dtype.name)
        self.held: dict[int, _Held] = {}
        self.matrices: dict[int, tuple[Any, bool]] = {}
        """For each operand of a product, its load and whether that is transposed."""
        self.scalars: dict[Any, tuple[Any, NumberReader]] = {}

    def run(self, stage: Stage, inputs: Sequence[tuple[torch.Tensor, Load]]) -> Kernel:
        for wanted, (tensor, load) in zip(stage.inputs, inputs, strict=True):
            self._load(wanted, tensor, load)
        for position in stage.computed:
            self.held[position] = self._compute(self.values[position])
        for position in stage.stored:
            self.kernel.store(self._whole(position).handle)
        self.kernel.set_kernel_info(self.plan.name, self.plan.name)
        self.kernel.setup()
        return Kernel(self.kernel, tuple(reader for _, reader in self.scalars.values()))

    def _load(self, wanted: Input, tensor: torch.Tensor, load: Load) -> None:
        value = self.values[wanted.value]
        shape, dtype = self.plan.in_kernel(value.shape), self.dtype(value.dtype)
        sizes, strides = list(tensor.shape), list(tensor.stride())
        if self.fixed_args is None:  # Each call brings them.
            sizes = strides = [-1] * tensor.dim()
        if load == Load.STRIDED:
            handle = self.kernel.view_load(sizes, strides, dtype)
        else:
            handle = self.kernel.load(sizes, dtype)
        if wanted.for_product:
            self.matrices[wanted.value] = handle, load == Load.TRANSPOSED
        else:
            self.held[wanted.value] = _Held(handle, shape)

    def _compute(self, value: Value) -> _Held:
        shape = self.plan.in_kernel(value.shape)
        if value.op == "matmul":
            (left, left_swapped), (right, right_swapped), *bias = map(
                self.matrices.__getitem__, value.args
            )
            biases = [handle for handle, _ in bias]
            return _Held(
                self.kernel.matmul(left, right, left_swapped, right_swapped, *biases), shape
            )
        if value.op == "expand":
            return self.held[value.args[0]]
        if value.op == "reshape":
            return _Held(
                self._reshaped(self._whole(value.args[0]).handle, shape, value.dtype), shape
            )
        if value.op == "cast":
            source = self.held[value.args[0]]
            return source._replace(handle=self._cast(source.handle, value.dtype))
        method = getattr(self.kernel, NATIVE[value.op].method)
        if value.op in REDUCTIONS:
            source = self._whole(value.args[0])
            dims = [dim for dim, size in enumerate(source.shape) if size != shape[dim]]
            return _Held(method(source.handle, dims, True), shape)

        shapes = [self.held[arg].shape for arg in value.args if arg in self.held]
        rank = max(map(len, shapes))
        columns = zip(*(padded(operand, rank) for operand in shapes), strict=True)
        shape = tuple(next((size for size in column if size != 1), 1) for column in columns)
        return _Held(method(*(self._operand(arg, value.op, shape) for arg in value.args)), shape)

    def _operand(self, position: int, op: str, shape: Shape) -> Any:
        if position in self.held:
            return self.held[position].handle
        return (
            self._full(position, shape) if op in _TENSOR_OPERANDS_ONLY else self._number(position)
        )

    def _whole(self, position: int) -> _Held:
        """A value with every broadcast carried out."""
        shape = self.plan.in_kernel(self.values[position].shape)
        if position not in self.held:
            return _Held(self._full(position, shape), shape)
        held = self.held[position]
        if held.shape == shape:
            return held
        return _Held(self.kernel.broadcast(held.handle, self._sizes(shape)), shape)

    def _reshaped(self, handle: Any, shape: Shape, dtype: DType) -> Any:
        if dtype is BOOL:
            return self._cast(self._reshaped(self._cast(handle, FLOAT16), shape, FLOAT16), dtype)
        return self.kernel.reshape(handle, self._sizes(shape))

    def _full(self, position: int, shape: Shape) -> Any:
        dtype = self.values[position].dtype
        wide = dtype if dtype.is_integer else FLOAT32
        handle = self.kernel.full(self._number(position), self._sizes(shape), self.dtype(wide))
        return handle if wide == dtype else self._cast(handle, dtype)

    def _cast(self, handle: Any, dtype: DType) -> Any:
        return self.kernel.cast(handle, self.dtype(dtype))

    def _number(self, position: int) -> Any:
        value, read = self.values[position], self.plan.number_reader(position)
        if value.op == "constant":
            return read(())
        return self._scalar(position, value.dtype.register.dtype, read)

    def _sizes(self, shape: Shape) -> list[Any]:
        return [size if isinstance(size, int) else self._size(size) for size in shape]

    def _size(self, size: Size) -> Any:
        return self._scalar(size, INT64, lambda args: evaluate(size, args))

    def _scalar(self, key: Any, dtype: DType, read: NumberReader) -> Any:
        if self.fixed_args is not None:
            return read(self.fixed_args)
        if key not in self.scalars:
            self.scalars[key] = self.kernel.scalar(self.dtype(dtype)), read
        return self.scalars[key][0]
