"""A kernel under construction: pulls program values into one loop nest."""

import copy
from collections.abc import Mapping

from .._ir.dtypes import BOOL, FLOAT, FLOAT32, INT, DType, RegisterType
from .._ir.ops import OPS, REDUCTIONS
from .._ir.program import PATCHES, VIEWS, Program, Value
from .._ir.sizes import Size, at_most, contiguous_strides, exact_quotient, product
from . import addressing
from .addressing import ORIGIN, AxisMustSplitError, Form, Index, NotAffineError, along, combine
from .bytecode import MAX_AXES, Place
from .keeping import is_computed_where_read
from .kernel import CONSTANTS, Access, Kernel, Lookup, Node, Store
from .readings import as_reading
from .tasks import DoesNotFitError, Home, NeedsBufferError, Scatter, Task


class Draft:
    def __init__(
        self, program: Program, homes: Mapping[int, Home], ready: Mapping[int, int], position: int
    ) -> None:
        self.program = program
        self.homes = homes
        self.ready = ready
        """For each buffer, the position of the last kernel that writes it."""
        self.position = position
        self.sizes: list[Size] = []
        """The size of each axis, outermost first."""
        self.reduced: frozenset[int] = frozenset()
        self.nodes: dict[Node, int] = {}
        self.stores: list[Store] = []
        self.known: dict[tuple[int, Index], int] = {}
        self.inherited = 0
        self.shares_work = False
        """Whether the latest task used something that was here before it."""
        self.is_reducing = False
        self.is_closed = False
        """No other work joins a copy, so that it can be left out if it would change nothing."""
        self._lookup: Lookup | None = None
        """While a gather's source is pulled, which has the axes from ``_first_indexed`` on too."""
        self._first_indexed = 0

    def clone(self) -> "Draft":
        clone = copy.copy(self)
        for name in ("sizes", "nodes", "stores", "known"):
            setattr(clone, name, copy.copy(getattr(self, name)))
        clone.inherited, clone.shares_work = len(self.nodes), False
        return clone

    def kernel(self) -> Kernel:
        return Kernel(tuple(self.sizes), self.reduced, tuple(self.nodes), tuple(self.stores))

    def start(self, task: Task) -> None:
        self.sizes = [size for size in task.sizes if size != 1]
        self.add(task)

    def add(self, task: Task) -> None:
        while True:
            try:
                return self._store(self.aligned(task))
            except AxisMustSplitError as split:
                self._split_axis(split.axis, split.inner)

    def aligned(self, task: Task) -> Task:
        """The task over this kernel's axes: all of them, or those that are not reduced."""
        axes, points = list(range(len(self.sizes))), product(task.sizes)
        if points != product(self.sizes) and not task.reduces:
            axes = [axis for axis in axes if axis not in self.reduced]
        shape = tuple(self.sizes[axis] for axis in axes)
        if points != product(shape):
            raise DoesNotFitError
        try:
            forms = addressing.reshape(tuple(map(along, axes)), shape, task.sizes, self.sizes)
        except NotAffineError:
            raise DoesNotFitError from None
        return task.substituted(dict(enumerate(forms)), tuple(self.sizes))

    def _split_axis(self, axis: int, inner: Size) -> None:
        if any(axis in s.access.lookup.places.axes for s in self.stores if s.access.lookup):
            raise DoesNotFitError
        outer = exact_quotient(self.sizes[axis], inner)
        assert outer is not None
        forms = {later: along(later + 1) for later in range(axis + 1, len(self.sizes))}
        forms[axis] = Form(((axis, inner), (axis + 1, 1)))
        self.sizes[axis : axis + 1] = outer, inner
        self.reduced = addressing.axes_of(
            addressing.substitute(tuple(map(along, self.reduced)), forms)
        )
        self.nodes = {
            node._replace(attr=node.attr.substituted(forms))
            if node.op == "load"
            else node: position
            for node, position in self.nodes.items()
        }
        self.stores = [
            store._replace(access=store.access.substituted(forms)) for store in self.stores
        ]
        self.known = {
            (value, addressing.substitute(index, forms)): node
            for (value, index), node in self.known.items()
        }

    def _store(self, task: Task) -> None:
        value, self.is_reducing = self.program.values[task.value], task.reduces
        if task.after is not None and self.position <= task.after:
            raise DoesNotFitError
        lookup = task.scatter and self._scatter_lookup(task, task.scatter)
        if task.reduces:
            reduced = addressing.axes_of([task.forms[dim] for dim in value.attr])
            if (self.reduced and reduced != self.reduced) or self.kernel().scatters:
                raise DoesNotFitError
            operand = self._pull(value.args[0], task.forms)
            for other in task.others:
                joins = REDUCTIONS[value.op].combine
                operand = self._apply(
                    joins, value.dtype.register, operand, self._pull(value.args[0], other)
                )
            self.reduced = reduced
            node = self._node(Node(value.op, (operand,), value.dtype.register))
            self.known[task.value, addressing.broadcast(task.forms, value.shape)] = node
        else:
            node = self._pull(task.value, task.forms)
        access = Access(task.buffer, value.dtype, (task.place,), lookup=lookup)
        self.stores.append(Store(node, access, is_patch=task.after is not None))

    def _scatter_lookup(self, task: Task, scatter: Scatter) -> Lookup:
        gathers = any(node.op == "load" and node.attr.lookup for node in self.nodes)
        if self.reduced or gathers:
            raise DoesNotFitError
        # Of equal indices, the last wins on the CPU. Along one axis, the order is certain.
        if len(task.forms[scatter.dim].terms) > 1:
            raise NeedsBufferError(scatter.places if task.value in self.homes else task.value)
        index = self._access(scatter.places, task.forms)
        self.shares_work |= any(
            s.access.lookup.places == index for s in self.stores if s.access.lookup
        )
        return Lookup(index, scatter.size, (scatter.stride,))

    def _gather(self, value: Value, index: Index) -> int:
        """The source is followed with further axes, which stand for the index's value."""
        (source, places), (dim, *nested) = value.args, value.attr
        size, first = self.program.values[source].shape[dim], len(self.sizes)
        self._lookup = Lookup(self._access(places, index), size, ())
        known, self._first_indexed = dict(self.known), first
        self.sizes.append(size)
        try:
            while True:
                axes = list(map(along, range(first, len(self.sizes))))
                form = combine(axes, contiguous_strides(self.sizes[first:]))
                inner = (*index[:dim], ORIGIN if size == 1 else form, *index[dim + 1 :])
                try:
                    return self._pull_indexed(value, inner)
                except AxisMustSplitError as split:
                    if split.axis < first:
                        raise
                    if not nested:
                        raise NeedsBufferError(source) from None
                    outer = exact_quotient(self.sizes[split.axis], split.inner)
                    self.sizes[split.axis : split.axis + 1] = outer or 1, split.inner
                    self.known = dict(known)
        finally:
            del self.sizes[first:]
            self._lookup, self.known = None, known

    def _pull_indexed(self, gather: Value, index: Index) -> int:
        source = gather.args[0]
        try:
            access = self._access(source, index)
            return self._node(
                Node("load", (), gather.dtype.register, self._indexed(access, source))
            )
        except NeedsBufferError as need:
            stored = need.value
        if not is_computed_where_read(self.program.values, gather, stored):
            raise NeedsBufferError(stored)
        try:
            node = self._pull(source, index)
        except NeedsBufferError:
            raise NeedsBufferError(stored) from None
        # It is a load that checks the index.
        nodes = self.kernel().pruned((Store(node, Access(-1, Place.NONE, ())),)).nodes
        lookups = [n.attr.lookup[:2] for n in nodes if n.op == "load" and n.attr.lookup]
        if self._lookup is None or self._lookup[:2] not in lookups:
            raise NeedsBufferError(stored)
        return node

    def _indexed(self, access: Access, position: int) -> Access:
        """The access without the axes that stand for an index."""
        assert self._lookup is not None
        axes = range(self._first_indexed, len(self.sizes))
        steps = [tuple(dict(form.terms).get(axis, 0) for form in access.forms) for axis in axes]
        outer = tuple(zip(contiguous_strides(self.sizes[axes[0] :]), steps[:-1], strict=False))
        is_flipped = any(step != 0 and at_most(step, 0) for step in steps[-1])
        if access.kind is Place.POSITION or is_flipped:
            raise NeedsBufferError(position)
        is_argument = any(home == (access.buffer, None) for home in self.homes.values())
        if not is_argument and any((n * steps[-1][0],) != step for n, step in outer):
            raise NeedsBufferError(position)
        lookup = self._lookup._replace(steps=steps[-1], outer=outer)
        return access.substituted(dict.fromkeys(axes, ORIGIN))._replace(lookup=lookup)

    def _load(self, access: Access, held_as: RegisterType, position: int) -> int:
        if self._lookup and max(access.axes, default=-1) >= self._first_indexed:
            access = self._indexed(access, position)
        return self._node(Node("load", (), held_as, access))

    def _access(self, position: int, index: Index) -> Access:
        """Where an element is, of a value that must be in memory or be a view of one that is."""
        value, home = self.program.values[position], self.homes.get(position)
        if home is None:
            if value.op == "bitcast":
                return self._access(value.args[0], index)._replace(kind=value.dtype)
            if value.op not in VIEWS:
                raise NeedsBufferError(position)
            return self._access(value.args[0], self._through_view(position, index))
        if self.ready.get(home.buffer, -1) >= self.position:
            raise DoesNotFitError
        place = index if home.strides is None else (combine(index, home.strides),)
        return Access(home.buffer, value.dtype, place)

    def _pull(self, position: int, index: Index) -> int:
        """The node that holds one element of a value."""
        node = self.known.get((position, index))
        if node is None:
            node = self.known[position, index] = self._compute(position, index)
        elif node < self.inherited and self._is_substantial(position, index):
            self.shares_work = True
        return node

    def _is_substantial(self, position: int, index: Index) -> bool:
        """Sharing a constant, or a broadcast weight, is no reason to share a kernel.

        Sharing the vector of two products is one.
        """
        axes = addressing.axes_of(index)
        missing = set(range(len(self.sizes))) - axes
        is_constant = self.program.values[position].op in CONSTANTS
        is_vector = self.is_reducing and bool(self.reduced) and self.reduced <= axes
        return not is_constant and (missing <= self.reduced or is_vector)

    def _compute(self, position: int, index: Index) -> int:
        value = self.program.values[position]
        held_as = value.dtype.register
        home = self.homes.get(position)
        if home is not None and self.ready.get(home.buffer, -1) >= self.position:
            # It is stored too late to load. Work that is done once for each row is cheap to repeat.
            is_narrow = self.reduced and not self.reduced & addressing.axes_of(index)
            if value.op in (*REDUCTIONS, *PATCHES) or not is_narrow:
                raise DoesNotFitError
        elif home is not None:
            return self._load(self._access(position, index), held_as, position)
        assert value.op not in REDUCTIONS, "a reduction has a home before it is used"
        match value.op:
            case "constant" | "size" | "scalar":
                return self._node(Node(value.op, (), held_as, value.attr[0]))
            case "iota":
                number = self._load(Access(-1, Place.POSITION, index), FLOAT, position)
                return self._cast(number, FLOAT32, value.dtype)
            case "gather" if self._lookup:
                raise NeedsBufferError(position)
            case "gather":
                return self._gather(value, index)
            case "bitcast":
                return self._bitcast(position, index)
            case "cat":
                return self._pull(*self._part(position, index))
            case "cast":
                source = self.program.values[value.args[0]].dtype
                return self._cast(self._pull(value.args[0], index), source, value.dtype)
        if value.op in OPS:
            return self._elementwise(value, index)
        return self._pull(value.args[0], self._through_view(position, index))

    def _through_view(self, position: int, index: Index) -> Index:
        view = self.program.values[position]
        shape = self.program.values[view.args[0]].shape
        if view.op == "reshape":
            try:
                return addressing.reshape(index, view.shape, shape, self.sizes)
            except NotAffineError:
                raise NeedsBufferError(position) from None
            except AxisMustSplitError:
                if len(self.sizes) > MAX_AXES:  # The plan may not be able to merge any.
                    raise NeedsBufferError(position) from None
                raise
        if view.op == "expand":
            return addressing.broadcast(index, shape)
        if view.op == "permute":
            return tuple(index[view.attr.index(dim)] for dim in range(len(shape)))
        dim, start, step = view.attr
        return (*index[:dim], combine([index[dim]], [step], start), *index[dim + 1 :])

    def _part(self, position: int, index: Index) -> tuple[int, Index]:
        """The one operand of a cat that the loop nest reads, and the index into it."""
        cat = self.program.values[position]
        (dim,) = cat.attr
        form, cut = index[dim], None
        try:
            first, last = addressing.span(form, self.sizes)
        except NotAffineError:
            raise NeedsBufferError(position) from None
        start: Size = 0
        for part in cat.args:
            shape = self.program.values[part].shape
            end = start + shape[dim]
            if at_most(start, first):
                if at_most(last + 1, end):
                    inside = ORIGIN if shape[dim] == 1 else combine([form], [1], 0 - start)
                    return part, (*index[:dim], inside, *index[dim + 1 :])
                cut = self._cut_at(form, end - first) or cut
            start = end
        raise NeedsBufferError(position, cut)

    def _cut_at(self, form: Form, distance: Size) -> tuple[int, Size] | None:
        """``distance`` is from the form's least position."""
        for axis, coefficient in form.terms:
            step, size = form.magnitude(coefficient), self.sizes[axis]
            at = exact_quotient(distance, step)
            if at is not None and at not in (0, size) and at_most(0, at) and at_most(at, size):
                return axis, at if step == coefficient else size - at
        return None

    def _elementwise(self, value: Value, index: Index) -> int:
        operands = [self.program.values[arg] for arg in value.args]
        args = [
            self._pull(arg, addressing.broadcast(index, operand.shape))
            for arg, operand in zip(value.args, operands, strict=True)
        ]
        held_as = operands[-1].dtype.register
        if value.op == "where":
            args[0] = self._cast(args[0], BOOL, held_as.dtype)
        node = self._apply(value.op, held_as, *args)
        # A short integer is computed in a whole register, so overflow must wrap here.
        return self._cast(node, INT.dtype, value.dtype) if value.dtype.is_integer else node

    def _bitcast(self, position: int, index: Index) -> int:
        """A float that is narrower than its register keeps all its bits only in memory."""
        value = self.program.values[position]
        source, target = self.program.values[value.args[0]].dtype, value.dtype
        if source.is_reduced or target.is_reduced:
            return self._load(self._access(position, index), target.register, position)
        node = self._pull(value.args[0], index)
        if source.is_floating:
            return self._apply(f"bits_of_{source}", source.register, node)
        if target.is_floating:
            return self._apply(f"{target}_from_bits", INT, node)
        return self._cast(node, source, target)

    def _exact_float(self, node: int) -> int | None:
        """An integer as a float that needs no conversion, and that every 16-bit float holds."""
        if reading := as_reading(list(self.nodes), node):
            load, offset = self._node(reading[0]), reading[1]
            number = Node("constant", (), FLOAT, str(offset))
            return self._apply("add", FLOAT, load, self._node(number)) if offset else load
        return None

    def _cast(self, node: int, source: DType, target: DType) -> int:
        held_as = source.register
        if target is BOOL:
            zero = self._node(Node("constant", (), held_as, "0"))
            return self._apply("ne", held_as, node, zero)
        if target is held_as.dtype:
            return node
        if target.is_integer:
            return self._apply(f"to_{target}", held_as, node)
        if held_as is INT and (exact := self._exact_float(node)) is not None:
            return exact if target.size == 2 else self._cast(exact, FLOAT32, target)
        if held_as is not target.register:
            node = self._apply(f"to_{target.register.dtype}", held_as, node)
        if target.is_reduced and source is not BOOL:
            return self._apply(f"round_{target}", target.register, node)
        return node

    def _apply(self, op: str, operands: RegisterType, *args: int) -> int:
        return self._node(Node(op, args, OPS[op].result_type(operands)))

    def _node(self, node: Node) -> int:
        return self.nodes.setdefault(node, len(self.nodes))
