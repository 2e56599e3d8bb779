"""A kernel: one loop nest over scalar operations, for any value of the sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._ir.dtypes import DType, RegisterType
from .._ir.ops import REDUCTIONS
from .._ir.sizes import Shape, Size, argument, contiguous_strides, product
from .._lazy import cached_property
from .addressing import Form, Index, along, axes_of, combine, substitute
from .bytecode import Kind

# The planner appends the number of parts of a split reduction to the arguments.
SPLITS = argument(-1)

CONSTANTS = ("constant", "size", "scalar")
"""Ops whose value is the same at every point of the loop nest."""

ACROSS = "across"
"""In a kernel that reduces all axes but the last: the sum along that one, for each point of it."""


class Access(NamedTuple):
    """A place in a buffer.

    An argument's strides are known only when it is passed, so there is a form for each of
    its dims. For a buffer that we allocate it is one form: the offset in elements.
    """

    buffer: int
    kind: Kind
    """A dtype, or ``Place.POSITION``."""
    forms: Index
    split_stride: Size = 0
    lookup: "Lookup | None" = None

    @property
    def axes(self) -> frozenset[int]:
        """Those along which it moves."""
        return axes_of(self.forms + (self.lookup.places.forms if self.lookup else ()))

    def substituted(self, forms: Mapping[int, Form]) -> "Access":
        lookup = self.lookup and self.lookup._replace(places=self.lookup.places.substituted(forms))
        return self._replace(forms=substitute(self.forms, forms), lookup=lookup)


class Lookup(NamedTuple):
    """What an integer in memory adds to an access. It must be below ``size``."""

    places: Access
    size: Size
    steps: tuple[Size, ...]
    """Its coefficient in each of the access's forms."""
    outer: tuple[tuple[Size, Shape], ...] = ()
    """For further dims that it runs through: so many steps must be as long as these."""


class Node(NamedTuple):
    """``op`` is an elementwise op, a reduction, ``ACROSS``, or one of these, with its ``attr``:

    load (an ``Access``), constant (the number as text), size (a ``Size``), scalar (a position).
    """

    op: str
    args: tuple[int, ...]
    type: RegisterType
    attr: Any = None


class Store(NamedTuple):
    node: int
    access: Access
    donor: int | None = None
    """A buffer whose memory this store may overwrite, once the kernel has read it."""
    is_patch: bool = False
    """It overwrites what an earlier kernel has stored."""


class Buffer(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType


@dataclass(frozen=True, eq=False)
class Kernel:
    sizes: Shape
    reduced: frozenset[int]
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]

    @cached_property
    def wide(self) -> tuple[bool, ...]:
        """For each node, whether it varies along the reduced axes (any axis, if there is none)."""
        wide: list[bool] = []
        for node in self.nodes:
            if node.op == "load":
                wide.append(self.is_wide(node.attr))
            else:
                wide.append(node.op not in REDUCTIONS and any(wide[arg] for arg in node.args))
        return tuple(wide)

    def is_wide(self, access: Access) -> bool:
        return not self.reduced or bool(access.axes & self.reduced)

    @cached_property
    def depth(self) -> tuple[int, ...]:
        """For each node, how many reductions in a row it waits for."""
        depth: list[int] = []
        for node in self.nodes:
            waits = max((depth[arg] for arg in node.args), default=0)
            depth.append(waits + (node.op in REDUCTIONS))
        return tuple(depth)

    @cached_property
    def single_pass(self) -> bool:
        """Whether no result of a reduction is broadcast back along the reduced axes."""
        late = [store.node for store in self.stores if self.is_wide(store.access)]
        late += [node.args[0] for node in self.nodes if node.op in REDUCTIONS]
        return not any(self.depth[node] for node in late)

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        """The stores, the loads, then their indices: the operands of the bytecode, in order."""
        direct = [store.access for store in self.stores]
        direct += [node.attr for node in self.nodes if node.op == "load"]
        return (*direct, *dict.fromkeys(one.lookup.places for one in direct if one.lookup))

    @property
    def scatters(self) -> bool:
        return any(store.access.lookup for store in self.stores)

    @cached_property
    def sums_across(self) -> bool:
        return any(node.op == ACROSS for node in self.nodes)

    @property
    def only_copies(self) -> bool:
        is_one_move = len(self.accesses) == 2 and [node.op for node in self.nodes] == ["load"]
        return is_one_move and not self.stores[0].is_patch

    def pruned(self, stores: tuple[Store, ...]) -> "Kernel":
        """The kernel with just these stores and the nodes that they need."""
        live = {store.node for store in stores}
        for position in reversed(range(len(self.nodes))):
            if position in live:
                live.update(self.nodes[position].args)
        moved = {old: new for new, old in enumerate(sorted(live))}
        nodes = tuple(
            self.nodes[old]._replace(args=tuple(moved[arg] for arg in self.nodes[old].args))
            for old in moved
        )
        stores = tuple(store._replace(node=moved[store.node]) for store in stores)
        return Kernel(self.sizes, self.reduced, nodes, stores)

    def split(self, first_buffer: int) -> tuple["Kernel", "Kernel", list[Buffer]]:
        """A single-pass kernel as two: one writes partial results, the other joins them."""
        kept = [axis for axis in range(len(self.sizes)) if axis not in self.reduced]
        shape = tuple(self.sizes[axis] for axis in kept)
        place = combine([along(axis) for axis in kept], contiguous_strides(shape))
        count, part_axis = product(shape), min(self.reduced)
        part = combine([place, Form(((part_axis, count),))], [1, 1])

        buffers: list[Buffer] = []
        partial_stores = [store for store in self.stores if self.is_wide(store.access)]
        loads: list[Node] = []
        joining = list(self.nodes)
        shift = sum(node.op in REDUCTIONS for node in self.nodes)
        for position, node in enumerate(self.nodes):
            joining[position] = node._replace(args=tuple(arg + shift for arg in node.args))
            if node.op in REDUCTIONS:
                buffer, dtype = first_buffer + len(buffers), node.type.dtype
                buffers.append(Buffer((SPLITS * count,), (1,), dtype))
                partial_stores.append(Store(position, Access(buffer, dtype, (place,), count)))
                joining[position] = node._replace(args=(len(loads),))
                loads.append(Node("load", (), node.type, Access(buffer, dtype, (part,))))

        sizes = [1 if axis in self.reduced else size for axis, size in enumerate(self.sizes)]
        sizes[part_axis] = SPLITS
        final = [s._replace(node=s.node + shift) for s in self.stores if not self.is_wide(s.access)]
        second = Kernel(tuple(sizes), self.reduced, (*loads, *joining), ())
        return self.pruned(tuple(partial_stores)), second.pruned(tuple(final)), buffers
