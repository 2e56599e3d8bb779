"""Cuts a program into as few kernels as it can, for any value of the sizes.

Each value that may have to reach memory is a task. A task joins a recent kernel if it shares work
with it, and otherwise starts a new one. A temporary that no kernel loads is never written.
"""

from dataclasses import dataclass, replace

from .._ir.ops import OPS, REDUCTIONS
from .._ir.program import PATCHES, Program, Value
from .._ir.sizes import Shape, Size, contiguous_strides, product, replaced
from .addressing import ORIGIN, Index, along, combine
from .bands import band_heights
from .crossing import crossed
from .donors import with_donors
from .draft import Draft
from .keeping import checked_apart, patched_in_turn, worth_keeping
from .kernel import Buffer, Kernel, Store
from .moves import with_raw_moves
from .node_order import fits
from .tasks import DoesNotFitError, Home, NeedsBufferError, Scatter, Task

# A task tries to join only so many kernels, which keeps scheduling linear.
RECENT_KERNELS = 6
# Reductions longer than this are worth spreading over many threads when there are few of them.
LONG_ROW = 1 << 17
FEW_ROWS = 32


@dataclass(frozen=True)
class Schedule:
    """Buffers are numbered: the arguments, the matrix products, then ``buffers``."""

    products: tuple[tuple[int, ...], ...]
    """For each product, the positions of its arguments."""
    buffers: dict[int, Buffer]
    kernels: tuple[Kernel, ...]
    outputs: tuple[int, ...]
    targets: frozenset[int]
    """Arguments that the caller overwrites with an output."""
    crossed: "Schedule | None" = None
    """The same work, for a machine that can sum rows and columns together."""


def schedule(program: Program) -> Schedule:
    return _Scheduler(program).run()


class _Scheduler:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.values = program.values
        self.homes: dict[int, Home] = {}
        self.ready: dict[int, int] = {}
        self.buffers: dict[int, Buffer] = {}
        self.drafts: list[Draft] = []
        self.copies: list[Draft] = []
        """Of arguments that are patched, and that no other kernel reads. They run first."""
        self.products: list[tuple[int, ...]] = []
        for position, value in enumerate(self.values):
            if value.op == "tensor":
                self.homes[position] = Home(value.attr[0], None)
            elif value.op == "matmul":
                self.homes[position] = Home(len(program.arguments) + len(self.products), None)
                self.products.append(tuple(self.values[arg].attr[0] for arg in value.args))
        self.first_buffer = len(program.arguments) + len(self.products)
        self.band_heights = band_heights(program)
        self.patched_in_turn = patched_in_turn(program)
        self.overwritable = {*program.donated, *(output.target for output in program.outputs)}

    def run(self) -> Schedule:
        wanted: dict[int, list[int]] = {}
        for number, output in enumerate(self.program.outputs):
            wanted.setdefault(output.value, []).append(number)
        apart = checked_apart(self.values)
        kept = worth_keeping(self.program, apart) - self.patched_in_turn
        outputs: dict[int, int] = {}
        for position, value in enumerate(self.values):
            for number in wanted.get(position, ()):
                strides = self.program.outputs[number].strides
                is_product = value.op == "matmul" and strides == contiguous_strides(value.shape)
                if is_product and self.homes[position].buffer not in outputs.values():
                    outputs[number] = self.homes[position].buffer
                else:
                    outputs[number] = self._materialize(position, strides)
            if position in kept and position not in self.homes:
                self._materialize(position, contiguous_strides(value.shape))

        output_buffers = tuple(outputs[number] for number in range(len(outputs)))
        needed = {*output_buffers, *(self.homes[n].buffer for n in apart)}
        kernels = self._finished_kernels(set(needed))
        plain = self._schedule(kernels, output_buffers)
        if joined := crossed(kernels, needed):
            return replace(plain, crossed=self._schedule(joined, output_buffers))
        return plain

    def _schedule(self, kernels: list[Kernel], outputs: tuple[int, ...]) -> Schedule:
        written = {store.access.buffer for kernel in kernels for store in kernel.stores}
        buffers = {number: self.buffers[number] for number in sorted(written)}
        targets = {
            buffer: output.target
            for buffer, output in zip(outputs, self.program.outputs, strict=True)
            if output.target is not None
        }
        products = range(len(self.program.arguments), self.first_buffer)
        dead = {*self.program.donated, *products} - set(outputs)
        dtypes = {home.buffer: self.values[n].dtype for n, home in self.homes.items()}
        kernels = [with_raw_moves(one) for one in with_donors(kernels, targets, dead, dtypes)]
        overwritten = frozenset(targets.values())
        return Schedule(tuple(self.products), buffers, tuple(kernels), outputs, overwritten)

    def _materialize(self, position: int, strides: Shape, piecewise: bool = False) -> int:
        value = self.values[position]
        buffer = self.first_buffer + len(self.buffers)
        self.buffers[buffer] = Buffer(value.shape, strides, value.dtype)
        if value.op in PATCHES and position not in self.homes:
            self._patch(position, strides, buffer)
        else:
            self._place_all(self._tasks(position, strides, buffer, piecewise))
        self.homes.setdefault(position, Home(buffer, strides))
        return buffer

    def _patch(self, position: int, strides: Shape, buffer: int) -> None:
        patches = [self.values[position]]
        while patches[0].args[0] in self.patched_in_turn:
            patches.insert(0, self.values[patches[0].args[0]])
        base, whole = patches[0].args[0], _identity(patches[0].shape)
        fill = Task(base, patches[0].shape, whole, buffer, combine(whole, strides))
        if self.values[base].op == "tensor":
            self._copy(fill, [arg for patch in patches for arg in patch.args[1:]])
        else:
            self._place_all([fill])
        for patch in patches:
            self._place_all([self._patch_task(patch, strides, buffer)])

    def _copy(self, fill: Task, sources: list[int]) -> None:
        """It can be left out only if nothing reads the argument after it."""
        argument = self.homes[fill.value].buffer
        if argument in self.overwritable:
            for source in sources:
                if self._reads(source, fill.value) and source != fill.value:
                    self._materialize(source, contiguous_strides(self.values[source].shape))
        is_read = any(a.buffer == argument for d in self.drafts for a in d.kernel().accesses)
        draft = Draft(self.program, self.homes, self.ready, len(self.drafts) if is_read else 0)
        draft.start(fill)
        draft.is_closed = True
        if is_read:
            self.drafts.append(draft)
            self.ready[fill.buffer] = draft.position
        else:
            self.copies.append(draft)

    def _reads(self, position: int, argument: int) -> bool:
        """Whether computing a value loads from an argument."""
        pending, seen = [position], set()
        while pending:
            position = pending.pop()
            if position not in seen and position not in self.homes:
                pending += self.values[position].args
            seen.add(position)
        return argument in seen

    def _patch_task(self, patch: Value, strides: Shape, buffer: int) -> Task:
        source, after = patch.args[-1], self.ready.get(buffer, -1)
        shape = self.values[source].shape
        task = Task(source, shape, _identity(shape), buffer, ORIGIN, after=after)
        if patch.op == "place":
            starts, steps = patch.attr[: len(shape)], patch.attr[len(shape) :]
            window = [
                combine([form], [step], start)
                for form, step, start in zip(task.forms, steps, starts, strict=True)
            ]
            return task._replace(place=combine(window, strides))
        (dim,) = patch.attr
        scatter = Scatter(patch.args[1], dim, patch.shape[dim], strides[dim])
        return task._replace(place=combine(task.forms, replaced(strides, dim, 0)), scatter=scatter)

    def _place_all(self, tasks: list[Task]) -> None:
        while tasks:
            tasks = self._place(tasks[0]) + tasks[1:]

    def _tasks(self, position: int, strides: Shape, buffer: int, piecewise: bool) -> list[Task]:
        """``piecewise`` stores a cat's or a reshape's operands, which never needs that value."""

        def task(source: int, source_strides: Shape, offset: Size = 0) -> Task:
            shape = self.values[source].shape
            index = _identity(shape)
            return Task(source, shape, index, buffer, combine(index, source_strides, offset))

        value = self.values[position]
        if value.op in REDUCTIONS and position not in self.homes:
            shape = self.values[value.args[0]].shape
            place = combine(_identity(value.shape), strides)
            tasks = [Task(position, shape, _identity(shape), buffer, place, reduces=True)]
            while (height := self.band_heights.get(position)) and tasks[-1].sizes[-2] != height:
                tasks += tasks.pop().cut(len(shape) - 2, height)
            return tasks
        if value.op == "cat":
            (dim,) = value.attr
            tasks = []
            start: Size = 0
            for part in value.args:
                tasks.append(task(part, strides, start * strides[dim]))
                start = start + self.values[part].shape[dim]
            return tasks
        if piecewise and value.op == "reshape":
            return [task(value.args[0], contiguous_strides(self.values[value.args[0]].shape))]
        return [task(position, strides)]

    def _place(self, task: Task) -> list[Task]:
        """Put a task into a kernel, or return what must be placed instead."""
        for old in reversed(self.drafts[-RECENT_KERNELS:]):
            if old.is_closed:
                continue
            draft = old.clone()
            try:
                draft.add(task)
            except (DoesNotFitError, NeedsBufferError):
                continue
            same_buffer = any(store.access.buffer == task.buffer for store in old.stores)
            kernel = draft.kernel()
            belongs = draft.shares_work or same_buffer or _measures_rows(old, kernel)
            if belongs and _passes_pay(kernel) and fits(kernel):
                self.drafts[draft.position] = draft
                self.ready[task.buffer] = max(self.ready.get(task.buffer, 0), draft.position)
                return []
        draft = Draft(self.program, self.homes, self.ready, len(self.drafts))
        try:
            draft.start(task)
        except NeedsBufferError as need:
            if need.cut is not None:
                aligned = draft.aligned(task)
                if aligned.may_cut(need.cut[0]):
                    return aligned.cut(*need.cut)
                if folded := aligned.folded(*need.cut):
                    return [folded]
            assert need.value not in self.homes, "storing it again would not help"
            self._materialize(need.value, contiguous_strides(self.values[need.value].shape), True)
            return [task]
        if not fits(draft.kernel()):
            # Views can make one small expression read its values at many places.
            inner = {v for v, _ in draft.known if v != task.value and v not in self.homes}
            steps = sorted(v for v in inner if self.values[v].op in (*OPS, "cast", "gather"))
            middle = steps[len(steps) // 2]
            self._materialize(middle, contiguous_strides(self.values[middle].shape))
            return [task]
        self.drafts.append(draft)
        self.ready[task.buffer] = draft.position
        return []

    def _finished_kernels(self, needed: set[int]) -> list[Kernel]:
        kernels = []
        for draft in reversed(self.copies + self.drafts):
            kernel = draft.kernel()
            stores = [_unrounded(kernel, s) for s in kernel.stores if s.access.buffer in needed]
            if stores:
                kernel = kernel.pruned(tuple(stores))
                if not any(node.op in REDUCTIONS for node in kernel.nodes):
                    kernel = replace(kernel, reduced=frozenset())
                needed.update(access.buffer for access in kernel.accesses)
                kernels.append(kernel)
        return kernels[::-1]


def _identity(shape: Shape) -> Index:
    return tuple(ORIGIN if size == 1 else along(dim) for dim, size in enumerate(shape))


def _unrounded(kernel: Kernel, store: Store) -> Store:
    """A store rounds by itself."""
    node = kernel.nodes[store.node]
    if node.op == f"round_{store.access.kind}":
        return store._replace(node=node.args[0])
    return store


def _measures_rows(old: Draft, kernel: Kernel) -> bool:
    """Statistics of two matrices share a kernel, so that what needs both can join it too."""
    is_by_rows = len(kernel.sizes) > 1 and old.reduced == kernel.reduced == {len(kernel.sizes) - 1}
    has_new_sum = sum(node.op in REDUCTIONS for node in old.nodes) < sum(
        node.op in REDUCTIONS for node in kernel.nodes
    )
    return is_by_rows and has_new_sum and not any(kernel.is_wide(s.access) for s in kernel.stores)


def _passes_pay(kernel: Kernel) -> bool:
    """Several passes pay only where one thread, or one block, can own a whole row."""
    if kernel.single_pass:
        return True
    kept = min(kernel.reduced)
    rows, length = product(kernel.sizes[:kept]), product(kernel.sizes[kept:])
    is_long = length > LONG_ROW if isinstance(length, int) else kept == 0
    are_few = isinstance(rows, int) and rows < FEW_ROWS
    return kept + len(kernel.reduced) == len(kernel.sizes) and not (is_long and are_few)
