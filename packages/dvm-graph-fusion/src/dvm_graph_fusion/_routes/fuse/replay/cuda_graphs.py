"""Puts code that is bound by the host into a CUDA graph, where nobody can tell.

Weights, and what the code writes to, are used where they are. Other inputs are copied in, and all
results are copied out. So nothing in a graph's memory outlives its replay, and the graphs of one
stream share that memory.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch.fx import Graph

from .... import _compat
from ...._ledger import LEDGER
from ...._targets import target_for
from ...._targets.extension import native
from ..collector import collector_paused
from ..record.guards import picker
from .capturable import Capturable, capturable

Run = Callable[[list[Any]], Any]

MEMORY_SHARE = 1 / 16
"""Of the device's, for all graphs together."""
# Weights or a cache at other addresses need another graph, which takes some tens of milliseconds.
MAX_GRAPHS = 4
REPLAYS_FOR_A_CAPTURE = 32

_BUSY_FILES = ("torch/nn/modules/module.py", "torch/utils/_contextlib.py", "fuse/callable.py")
_lock = threading.RLock()
_captures: "weakref.WeakSet[_Capture]" = weakref.WeakSet()


def maybe_captured(run: Run, graph: Graph) -> Run:
    """``graph`` has its regions."""
    plan = capturable(graph)
    return run if plan is None else _Graphed(run, plan)


class _Graphed:
    def __init__(self, run: Run, plan: Capturable) -> None:
        self.run, self.plan = run, plan
        self.fixed = picker(plan.fixed)
        self.stream = functools.partial(_compat.current_raw_stream(), plan.device.index)
        self.captures: dict[Any, _Capture] = {}
        self.recent: deque[Any] = deque(maxlen=MAX_GRAPHS)
        self.credit = float(MAX_GRAPHS * REPLAYS_FOR_A_CAPTURE)

    def __call__(self, inputs: list[Any]) -> Any:
        key = self.stream(), native().addresses(self.fixed(inputs))
        with _lock:
            capture = self.captures.get(key)
            if capture is None or capture.has_better_builds():
                capture = self._capture(key, inputs) or capture
            if capture is not None and capture.fits(inputs):
                self.credit += 1
                return capture.replay(inputs)
        return self.run(inputs)

    def _capture(self, key: Any, inputs: list[Any]) -> "_Capture | None":
        """Only once this thread has run the code at these addresses, which sets libraries up."""
        is_warm = (threading.get_ident(), key) in self.recent
        self.recent.append((threading.get_ident(), key))
        if not is_warm or self.credit < REPLAYS_FOR_A_CAPTURE or _is_another_thread_busy():
            return None
        self.credit -= REPLAYS_FOR_A_CAPTURE
        try:
            capture = _Capture(self.run, self.plan, inputs, key[0])
        except RuntimeError as error:
            LEDGER.declined("CUDA graph", str(error).partition("\n")[0])
            self.credit = -float("inf")
            return None
        self.captures.pop(key, None)
        self.captures[key] = capture
        if len(self.captures) > MAX_GRAPHS:
            del self.captures[next(iter(self.captures))]
        LEDGER.applied("CUDA graph", f"{self.plan.launches} launches")
        return capture


class _Capture:
    def __init__(self, run: Run, plan: Capturable, inputs: list[Any], stream: int) -> None:
        self.device, self.stream = plan.device, stream
        self.copied, self.written = picker(plan.copied), picker(plan.written)
        self.strides = [x.stride() for x in self.copied(inputs)]
        self.buffers = [_like(x) for x in self.copied(inputs)]
        static = list(inputs)
        for position, buffer in zip(plan.copied, self.buffers, strict=True):
            static[position] = buffer
        self.load = _Copier(self.buffers)

        others = [other for other in _captures if other.device == self.device]
        sharing = next((other for other in others if other.stream == stream), None)
        self.pool: _Pool = sharing.pool if sharing else _Pool()
        self.graph = torch.cuda.CUDAGraph()
        before = torch.cuda.memory_reserved(self.device)
        with target_for(self.device).without_waiting() as pending, self._capturing(sharing):
            self.outputs = list(run(static))
        self.pending: list[Future[Any]] = pending
        self.results = [x for x in self.outputs if x is not None]
        self.store = _Copier(self.results)

        self.pool.bytes += max(0, torch.cuda.memory_reserved(self.device) - before)
        self.own_bytes = sum(buffer.untyped_storage().nbytes() for buffer in self.buffers)
        held = sum(pool.bytes for pool in {capture.pool for capture in (self, *others)})
        held += sum(capture.own_bytes for capture in (self, *others))
        if held > MEMORY_SHARE * torch.cuda.get_device_properties(self.device).total_memory:
            raise RuntimeError("the graphs would take too much of the device's memory")
        _captures.add(self)

    def has_better_builds(self) -> bool:
        return bool(self.pending) and all(future.done() for future in self.pending)

    def fits(self, inputs: list[Any]) -> bool:
        """A backward's inputs have no guards."""
        return list(map(torch.Tensor.stride, self.copied(inputs))) == self.strides

    def replay(self, inputs: list[Any]) -> list[Any]:
        self.load.copy(self.buffers, self.copied(inputs))
        self.graph.replay()
        if written := self.written(inputs):
            torch.autograd.graph.increment_version(written)
        inputs.clear()
        results = list(map(_like, self.results))
        self.store.copy(results, self.results)
        if len(results) == len(self.outputs):
            return results
        rest = iter(results)
        return [None if output is None else next(rest) for output in self.outputs]

    @contextlib.contextmanager
    def _capturing(self, sharing: "_Capture | None") -> Iterator[None]:
        current, side = (
            torch.cuda.current_stream(self.device),
            _side_stream(self.device, self.stream),
        )
        side.wait_stream(current)
        try:
            with collector_paused(), torch.cuda.stream(side):  # To free a graph would end it.
                with torch.inference_mode(False):  # The generator keeps tensors that this makes.
                    pool = sharing.graph.pool() if sharing else None
                    self.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    yield
                finally:
                    self.graph.capture_end()
        finally:
            current.wait_stream(side)


class _Pool:
    bytes = 0


class _Copier:
    """Copies tensors like the examples, in one launch for each dtype."""

    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        groups = defaultdict(list)
        for position, example in enumerate(examples):
            groups[example.dtype].append(position)
        self.groups = [picker(positions) for positions in groups.values()]
        self.repeating = [n for n, x in enumerate(examples) if 0 in x.stride()]

    def copy(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        if self.repeating:
            targets, sources = list(targets), list(sources)
            for n in self.repeating:
                targets[n], sources[n] = _without_repeats(targets[n]), _without_repeats(sources[n])
        for group in self.groups:
            if len(chosen := group(targets)) == 1:  # The other kernel gives a tensor few blocks.
                chosen[0].copy_(group(sources)[0])
            else:
                _compat.copy_each(list(chosen), list(group(sources)))


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided(
        [size if step else min(size, 1) for size, step in pairs], tensor.stride()
    )


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


@functools.cache
def _side_stream(device: torch.device, replayed_on: int) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each, which graphs that run at the same time must not share."""
    return torch.cuda.Stream(device)


def _is_another_thread_busy() -> bool:
    """During a capture, torch lets no other thread draw random numbers or wait for the device."""
    for thread, innermost in sys._current_frames().items():
        frame: Any = innermost if thread != threading.get_ident() else None
        while frame is not None:
            if frame.f_code.co_filename.endswith(_BUSY_FILES):
                return True
            frame = frame.f_back
    return False
