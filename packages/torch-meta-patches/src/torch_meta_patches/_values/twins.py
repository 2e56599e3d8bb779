"""The values of meta storages, worked out on the CPU only when somebody asks for them.

A twin is the contents of one storage at one moment: a result of a recorded step. Views share
their storage's twin, and a write gives the storage a new one.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from .._compat import base_of, unobserved

# A longer chain of steps is worked out at once, to bound the memory that it holds.
MAX_PENDING_STEPS = 2000


class UnavailableError(Exception):
    """The values were never written, or the CPU could not work them out."""


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        storage_bytes = tensor.untyped_storage().nbytes()
        offset = int(tensor.storage_offset())
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, storage_bytes)

    @property
    def storage_elements(self) -> int:
        return self.storage_bytes // self.dtype.itemsize


class Contents(NamedTuple):
    """A storage's bytes, and which of them have been written (None: all)."""

    data: torch.Tensor
    written: torch.Tensor | None = None

    @classmethod
    def blank(cls, size: int) -> "Contents":
        data = torch.zeros(size, dtype=torch.uint8, device="cpu")
        return cls(data, torch.zeros_like(data, dtype=torch.bool))

    @classmethod
    def holding(cls, values: torch.Tensor, layout: Layout) -> "Contents":
        if tuple(values.shape) != layout.shape:
            raise UnavailableError
        contents = cls(torch.zeros(layout.storage_bytes, dtype=torch.uint8, device="cpu"))
        contents.values(layout).copy_(values)
        return contents

    def copy(self) -> "Contents":
        return Contents(self.data.clone(), None if self.written is None else self.written.clone())

    def values(self, layout: Layout) -> torch.Tensor:
        values = torch.empty(0, dtype=layout.dtype, device="cpu")
        return values.set_(self.data.untyped_storage(), layout.offset, layout.shape, layout.stride)

    def written_flags(self, layout: Layout) -> torch.Tensor | None:
        """A view with one flag for each byte of each element, in an extra last dimension."""
        if self.written is None:
            return None
        size = layout.dtype.itemsize
        stride = [*(step * size for step in layout.stride), 1]
        return self.written.as_strided([*layout.shape, size], stride, layout.offset * size)


class Step:
    """A computation that has been put off. It gives the contents of one or more storages."""

    __slots__ = ("_compute", "_inputs", "_results", "assumptions", "depth")

    def __init__(
        self,
        compute: Callable[[], Sequence[Contents]],
        inputs: Iterable["Step"] = (),
        assumptions: frozenset[str] = frozenset(),
    ) -> None:
        self._compute: Callable[[], Sequence[Contents]] | None = compute
        self._inputs = tuple(inputs)
        self._results: Sequence[Contents] | None = None
        self.assumptions: frozenset[str] = assumptions.union(*(s.assumptions for s in self._inputs))
        self.depth: int = 1 + max((step.depth for step in self._inputs), default=0)
        if self.depth > MAX_PENDING_STEPS:
            self._run_with_inputs()

    def results(self) -> Sequence[Contents]:
        if self._compute is not None:
            self._run_with_inputs()
        if self._results is None:
            raise UnavailableError
        return self._results

    def _run_with_inputs(self) -> None:
        pending = [self]
        with unobserved():
            while pending:
                waiting = [step for step in pending[-1]._inputs if step._compute is not None]
                if waiting:
                    pending.extend(waiting)
                else:
                    pending.pop()._run()

    def _run(self) -> None:
        if (compute := self._compute) is None:
            return
        try:
            self._results = compute()
        except (UnavailableError, RuntimeError, IndexError, ValueError, TypeError):
            self._results = None  # No CPU kernel, say. Whoever asks is told that it is unknown.
        self._compute, self._inputs, self.depth = None, (), 0


class Twin(NamedTuple):
    step: Step
    position: int
    storage_bytes: int
    uniform: bool = False
    """Every element is the same, and the contents hold just one."""

    def contents(self) -> Contents:
        return self.step.results()[self.position]


class View(NamedTuple):
    """A tensor's values at one moment. It does not keep the tensor alive."""

    twin: Twin
    layout: Layout

    def read(self) -> torch.Tensor:
        """The values on the CPU, which must not be changed. Call it ``unobserved``."""
        contents = self.twin.contents()
        if self.twin.uniform:
            return contents.data.view(self.layout.dtype)[0].expand(self.layout.shape)
        written = contents.written_flags(self.layout)
        if written is not None and not written.all():
            raise UnavailableError
        return contents.values(self.layout)


_twins: weakref.WeakKeyDictionary[torch.UntypedStorage, Twin] = weakref.WeakKeyDictionary()


def is_weight(tensor: torch.Tensor) -> bool:
    """Parameters are placeholders for a checkpoint, even those that start as zeros or ones."""
    if isinstance(tensor, torch.nn.Parameter):
        return True
    return isinstance(base_of(tensor), torch.nn.Parameter)


def view_of(tensor: torch.Tensor) -> View | None:
    """What is known of a meta tensor."""
    twin = _twins.get(tensor.untyped_storage())
    if twin is None:
        return snapshot(torch.empty_like(tensor, device="cpu")) if tensor.numel() == 0 else None
    if is_weight(tensor):
        forget(tensor)
        return None
    layout = Layout.of(tensor)
    if tensor.is_conj() or tensor.is_neg() or layout.storage_bytes != twin.storage_bytes:
        return None
    return View(twin, layout)


def snapshot(tensor: torch.Tensor) -> View:
    """The present values of a tensor on a real device."""
    with unobserved():
        values = tensor.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(values.untyped_storage())
    layout = Layout.of(values)
    return View(Twin(Step(lambda: [Contents(data)]), 0, layout.storage_bytes), layout)


def attach(tensor: torch.Tensor, step: Step, position: int = 0, uniform: bool = False) -> None:
    storage = tensor.untyped_storage()
    _twins[storage] = Twin(step, position, storage.nbytes(), uniform)


def attach_values(
    tensor: torch.Tensor, make: Callable[[], torch.Tensor], assumptions: Iterable[str] = ()
) -> None:
    """Give a fresh meta tensor the values that ``make`` will return."""
    layout = Layout.of(tensor)
    attach(tensor, Step(lambda: [Contents.holding(make(), layout)], (), frozenset(assumptions)))


def forget(tensor: torch.Tensor) -> None:
    _twins.pop(tensor.untyped_storage(), None)


def forget_all() -> None:
    _twins.clear()
