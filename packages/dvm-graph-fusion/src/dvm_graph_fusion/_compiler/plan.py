"""Plans a schedule for real shapes: what to allocate, and the bytecode of each kernel."""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._ir.builder import EXACT_FLOAT_INTEGERS
from .._ir.dtypes import DType
from .._ir.reference import torch_dtype
from .._ir.sizes import Shape, evaluate, evaluate_all
from .assemble import Code, Style
from .bytecode import KIND_NUMBERS, MAX_AXES, MAX_OPERANDS, Mode, Place
from .geometry import Axis, Geometry, arrange
from .kernel import Access, Buffer, Kernel
from .schedule import Schedule
from .tiling import CrossingTiler, Tiler, Tiling, Workload

# The machines count rows and tiles in 32 bits, and a tile can be as small as 64 elements.
MAX_ROW_BITS = 31
MAX_ELEMENT_BITS = 37
LARGEST_INT = 2**31 - 1


class UnplannableError(Exception):
    """The machines cannot run these shapes; the reference interpreter can."""


class Allocation(NamedTuple):
    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    donor: int
    """The argument whose memory to use, or -1."""

    def is_donor_itself(self, args: Sequence[Any]) -> bool:
        donor = args[self.donor]
        return self.donor >= 0 and (donor.shape, donor.stride()) == (self.shape, self.strides)


class Launch(NamedTuple):
    bytecode: bytes
    kernel: Kernel
    geometry: Geometry
    tiling: Tiling
    code: Code

    def __str__(self) -> str:
        mode, lane, rows, loops, _ = self.geometry
        tile = f"{self.tiling.rows} x {self.tiling.lanes * self.tiling.style.elements}"
        lines = [f"{mode.name.lower()} mode, tiles of {tile}, {self.tiling.splits} part(s)"]
        for name, axes in (("lanes", [lane]), ("rows", rows), ("reduced", loops)):
            lines += [f"{name} {axis.size}, operand strides {axis.strides}" for axis in axes]
        return "\n".join([*lines, str(self.code)])


class Plan(NamedTuple):
    allocations: list[Allocation]
    launches: list[Launch]


class Planner:
    def __init__(self, schedule: Schedule, tiler: Tiler) -> None:
        self.schedule = schedule
        self.tiler = tiler
        self.spare_buffer = max([*schedule.buffers, *schedule.outputs]) + 1
        self._codes: dict[tuple[Kernel, Style], Code] = {}
        self._splits: dict[Kernel, tuple[Kernel, Kernel, dict[int, Buffer]]] = {}
        self._crossed: Planner | None = None
        if schedule.crossed and isinstance(tiler, CrossingTiler):
            self._crossed = Planner(schedule.crossed, tiler)

    def plan(self, args: Sequence[Any]) -> Plan:
        """``args`` are the region's arguments, then its matrix products."""
        if self._crossed:
            with contextlib.suppress(UnplannableError):
                return self._crossed.plan(args)
        strides = [arg.stride() if isinstance(arg, torch.Tensor) else () for arg in args]
        donors: dict[int, int] = {}
        plan = Plan([], [])
        for kernel in self.schedule.kernels:
            geometry, offsets = _locate(kernel, args, strides)
            donors |= self._donors(kernel, geometry, offsets, args)
            if kernel.only_copies and (target := kernel.stores[0].access.buffer) in donors:
                copy = _allocation(target, self.schedule.buffers[target], args, donors[target])
                if copy.is_donor_itself(args):
                    continue
            tiling = self._tile(kernel, geometry, kernel.single_pass)
            if kernel.scatters:  # One host thread writes the rows in order.
                tiling = tiling._replace(grain=LARGEST_INT)
            if tiling.splits == 1:
                plan.launches.append(self._encode(kernel, geometry, offsets, tiling, args))
            else:
                self._plan_split(kernel, args, strides, plan)
        for number, buffer in self.schedule.buffers.items():
            allocation = _allocation(number, buffer, args, donors.get(number, -1))
            # A target is copied to afterwards, which is safe only if that changes nothing.
            if allocation.donor in self.schedule.targets and not allocation.is_donor_itself(args):
                allocation = allocation._replace(donor=-1)
            plan.allocations.append(allocation)
        return plan

    def _plan_split(
        self, kernel: Kernel, args: Sequence[Any], strides: list[tuple[int, ...]], plan: Plan
    ) -> None:
        if kernel not in self._splits:
            position = self.schedule.kernels.index(kernel)
            first_buffer = self.spare_buffer + MAX_OPERANDS * position
            first, second, buffers = kernel.split(first_buffer)
            self._splits[kernel] = first, second, dict(enumerate(buffers, first_buffer))
        first, second, partials = self._splits[kernel]
        geometry, offsets = _locate(first, args, strides)
        tiling = self._tile(first, geometry, may_split=True)
        args = [*args, tiling.splits]
        plan.allocations.extend(_allocation(n, b, args, -1) for n, b in partials.items())
        plan.launches.append(self._encode(first, geometry, offsets, tiling, args))
        geometry, offsets = _locate(second, args, strides)
        tiling = self._tile(second, geometry, may_split=False)
        plan.launches.append(self._encode(second, geometry, offsets, tiling, args))

    def _code(self, kernel: Kernel, style: Style) -> Code:
        code = self._codes.get((kernel, style))
        if code is None:
            code = self._codes[kernel, style] = style.assemble(kernel)
        return code

    def _tile(self, kernel: Kernel, geometry: Geometry, may_split: bool) -> Tiling:
        sizes = [a.kind.size if isinstance(a.kind, DType) else 1 for a in kernel.accesses]
        code = functools.partial(self._code, kernel)
        work = Workload(geometry, sizes, kernel.single_pass, may_split, code)
        if not kernel.sums_across:
            return self.tiler(work)
        assert isinstance(self.tiler, CrossingTiler)
        has_rows_as_lanes = geometry.mode == Mode.COLUMN and geometry.kept_rows == 1
        if has_rows_as_lanes and (tiling := self.tiler.whole_rows(work)):
            return tiling
        raise UnplannableError("rows and columns cannot be summed together")

    def _donors(
        self, kernel: Kernel, geometry: Geometry, offsets: list[int], args: Sequence[Any]
    ) -> dict[int, int]:
        """The stores that land, element for element, on what is loaded from their donor."""
        donors = {}
        axes = (geometry.lane, *geometry.rows, *geometry.loops)
        for store, (_, access, donor, _) in enumerate(kernel.stores):
            if donor is not None:
                load = [place.buffer for place in kernel.accesses].index(donor)
                points = geometry.points if kernel.is_wide(access) else geometry.results
                if (
                    offsets[load] == offsets[store]
                    and all(axis.strides[load] == axis.strides[store] for axis in axes)
                    and args[donor].numel() == points
                ):
                    donors[access.buffer] = donor
        return donors

    def _encode(
        self,
        kernel: Kernel,
        geometry: Geometry,
        offsets: list[int],
        tiling: Tiling,
        args: Sequence[Any],
    ) -> Launch:
        code, outer = self._code(kernel, tiling.style), geometry.rows + geometry.loops
        record = code.record(args)
        record.mode, record.row_rank, record.rank = geometry.mode, len(geometry.rows), len(outer)
        record.lanes, record.sizes = geometry.lane.size, tuple([axis.size for axis in outer])
        record.tile_lanes, record.tile_rows = tiling.lanes, tiling.rows
        record.splits, record.vector, record.grain = tiling.splits, tiling.vector, tiling.grain
        record.elements, record.operand_count = tiling.style.elements, len(offsets)
        outer_strides = zip(*[axis.strides for axis in outer], strict=True)
        columns = zip(kernel.accesses, offsets, geometry.lane.strides, outer_strides, strict=True)
        operands = record.operands
        for number, (access, offset, lane_stride, strides) in enumerate(columns):
            kind, split_stride = KIND_NUMBERS[access.kind], evaluate(access.split_stride, args)
            place = offset, access.buffer, kind, *_lookup_fields(kernel, access, args)
            operands[number] = *place, split_stride, lane_stride, strides
        return Launch(bytes(record), kernel, geometry, tiling, code)


def _allocation(number: int, buffer: Buffer, args: Sequence[Any], donor: int) -> Allocation:
    shape, strides = evaluate_all(buffer.shape, args), evaluate_all(buffer.strides, args)
    return Allocation(number, shape, strides, torch_dtype(buffer.dtype), donor)


def _lookup_fields(kernel: Kernel, access: Access, args: Sequence[Any]) -> tuple[int, int, int]:
    """The number of its index's operand, the index's size and its stride."""
    if access.lookup is None:
        return 0, 0, 0
    index, size, steps, outer = access.lookup
    is_argument = access.buffer < len(args) and isinstance(args[access.buffer], torch.Tensor)
    strides = args[access.buffer].stride() if is_argument else (1,)

    def stride_of(coefficients: Shape) -> int:
        return sum(map(operator.mul, strides, evaluate_all(coefficients, args)))

    stride = stride_of(steps)
    if any(evaluate(count, args) * stride != stride_of(step) for count, step in outer):
        raise UnplannableError("the strides of dims that are indexed together do not nest")
    if not 0 < evaluate(size, args) <= LARGEST_INT or not 0 <= stride <= LARGEST_INT:
        raise UnplannableError(
            "an indexed dim is empty or flipped, or its size or stride is 2^31 or more"
        )
    return kernel.accesses.index(index), evaluate(size, args), stride


def _locate(
    kernel: Kernel, args: Sequence[Any], tensor_strides: list[tuple[int, ...]]
) -> tuple[Geometry, list[int]]:
    """The kernel's loop nest, and each operand's first element."""
    sizes = evaluate_all(kernel.sizes, args)
    if min(sizes, default=1) < 1:
        raise UnplannableError("a size is zero")
    if math.prod(sizes) >> MAX_ELEMENT_BITS:
        raise UnplannableError(f"2^{MAX_ELEMENT_BITS} elements or more")
    offsets, columns = [], []
    for access in kernel.accesses:
        is_argument = 0 <= access.buffer < len(tensor_strides)
        strides, offset = [0] * len(sizes), 0
        dim_strides = tensor_strides[access.buffer] if is_argument else (1,)
        for (terms, start, _), stride in zip(access.forms, dim_strides, strict=True):
            offset += stride * (start if type(start) is int else evaluate(start, args))
            for axis, step in terms:
                strides[axis] += stride * (step if type(step) is int else evaluate(step, args))
        if access.kind is Place.POSITION:
            last = offset + sum(max(s, 0) * (n - 1) for s, n in zip(strides, sizes, strict=True))
            if last > EXACT_FLOAT_INTEGERS:
                raise UnplannableError("a range of over 2^24 numbers")
        offsets.append(offset)
        columns.append(strides)
    axes = list(map(Axis, sizes, zip(*columns, strict=True)))
    geometry = arrange(axes, kernel.reduced, len(offsets), kernel.single_pass)
    if len(geometry.rows) + len(geometry.loops) > MAX_AXES:
        raise UnplannableError(f"more than {MAX_AXES + 1} axes cannot be merged")
    if max(geometry.kept_rows, geometry.reduced_rows) >> MAX_ROW_BITS:
        raise UnplannableError(f"2^{MAX_ROW_BITS} rows or more")
    return geometry, offsets
