"""Counts the FLOPs and the memory of whatever runs in a block."""

import collections
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _compat
from .._compat import Key, Op, aten
from .._device.imitation import IMITATED_COMPOSITES, imitated_device
from .._dispatch.interception import tensors_in
from .._lifecycle import enable
from .._shared.reporting import format_table
from . import flops
from .attribution import ModuleAttribution
from .cuda_scratch import scratch_bytes
from .memory import Block, Memory, MemoryLog, total_by_kind
from .units import format_bytes, format_flops


@dataclass(frozen=True)
class ModuleCost:
    """A module's FLOPs, and what it holds at the moment of the peak; its children included."""

    flops: int
    at_peak: Memory


class Measurement:
    """What ``measure`` found. It can be read inside the block as well as after it."""

    def __init__(self, recorder: "_Recorder") -> None:
        self._recorder = recorder
        self._timeline: list[Memory] = []

    @property
    def flops(self) -> int:
        return sum(self._recorder.flops.values())

    @property
    def peak_bytes(self) -> int:
        return self.at_peak.total

    @property
    def at_peak(self) -> Memory:
        """The peak, split into weights, activations, gradients and optimizer state."""
        return max(self.timeline, key=lambda memory: memory.total)

    @property
    def timeline(self) -> list[Memory]:
        """The memory before the first op, and then during each op."""
        recorder = self._recorder
        if not self._timeline:
            timeline = recorder.log.timeline(recorder.device_blocks())
            if recorder.model is not None:
                return timeline
            self._timeline = timeline
        return self._timeline

    @property
    def by_module(self) -> dict[str, ModuleCost]:
        """Keyed like ``named_modules()``: "" is the whole block."""
        totals = [memory.total for memory in self.timeline]
        peak = totals.index(max(totals))
        flops: collections.Counter[str] = collections.Counter()
        blocks = collections.defaultdict(list)
        for module, count in self._recorder.flops.items():
            for name in _with_ancestors(module):
                flops[name] += count
        for block in self._recorder.device_blocks():
            for name in _with_ancestors(block.module) if block.is_alive(peak) else ():
                blocks[name].append(block)
        names = self._recorder.modules.names.values()
        return {name: ModuleCost(flops[name], total_by_kind(blocks[name])) for name in names}

    def table(self, depth: int = 1) -> str:
        """``by_module`` as text, down to the given depth."""
        rows = [
            (
                name or "(all)",
                format_flops(cost.flops),
                *map(format_bytes, vars(cost.at_peak).values()),
            )
            for name, cost in self.by_module.items()
            if not name or (name.count(".") < depth and (cost.flops or cost.at_peak.total))
        ]
        return format_table(("module", "FLOPs", *vars(Memory())), rows)

    def __repr__(self) -> str:
        summary = f"{format_flops(self.flops)}, peak {format_bytes(self.peak_bytes)}"
        return f"{summary}\n{self.table()}"


def _with_ancestors(name: str) -> list[str]:
    return ["", *itertools.accumulate(name.split("."), "{}.{}".format)] if name else [""]


def _stored(value: Any) -> Iterator[torch.Tensor]:
    """The tensors that own the memory: wrapper subclasses keep theirs inside."""
    for tensor in tensors_in(value):
        if hasattr(tensor, "__tensor_flatten__"):
            yield from _stored([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif tensor.is_sparse:
            yield from (tensor._indices(), tensor._values())
        elif tensor.layout == torch.strided:
            yield tensor


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model: torch.nn.Module | None = model
        self.log = MemoryLog()
        self.modules = ModuleAttribution(model)
        self.flops: collections.Counter[str] = collections.Counter()
        self._formulas = flops.formulas()
        self._like = imitated_device()
        self._owners: dict[int, str] = {}
        self._gradient_sum: tuple[Block, Block] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def install(self, hooks: ExitStack, model: torch.nn.Module) -> None:
        self._label_weights(model)
        self.modules.install(hooks)
        hooks.enter_context(register_optimizer_step_post_hook(self._label_optimizer_state))
        for parameter in model.parameters():
            if not is_lazy(parameter) and parameter.requires_grad and parameter.is_leaf:
                hook = parameter.register_post_accumulate_grad_hook(self._label_gradient)
                hooks.enter_context(hook)
        hooks.callback(self._finish, model)
        hooks.enter_context(self)

    def device_blocks(self) -> list[Block]:
        """Host memory, such as inputs before they move, counts only if nothing else is in use."""
        blocks = self.log.blocks
        on_device = [block for block in blocks if block.device != "cpu" or block.kind == "weights"]
        return on_device if any(block.device != "cpu" for block in blocks) else blocks

    def _finish(self, model: torch.nn.Module) -> None:
        self._label_weights(model)  # Lazy modules have theirs only now.
        self.log.stop()
        self.model = None

    def _label(self, value: Any, kind: str, module: str) -> None:
        for tensor in _stored(value):
            block = self.log.block_of(tensor, module)
            if block.kind == "activations":
                block.kind, block.module = kind, module

    def _label_weights(self, model: torch.nn.Module) -> None:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            module = self._owners[id(tensor)] = name.rpartition(".")[0]
            if not is_lazy(tensor):
                self._label(tensor, "weights", module)
                self._label(tensor.grad if tensor.is_leaf else None, "gradients", module)

    def _label_gradient(self, parameter: torch.Tensor) -> None:
        self._label(parameter.grad, "gradients", self._owners[id(parameter)])

    def _label_optimizer_state(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter, state in optimizer.state.items():
            if id(parameter) in self._owners:
                self._label([*state.values()], "optimizer", self._owners[id(parameter)])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Op):
            return op(*args, **kwargs)
        if (key := _decomposing_key(op, args)) is not None:
            with self:
                return _compat.call_kernel(op, key, *args, **kwargs)
        self._settle_gradient_sum()
        log, module = self.log, self.modules.current()
        log.now += 1
        is_literal = op is aten.lift_fresh.default
        inputs = [log.block_of(t, module, is_literal) for t in _stored([*args, *kwargs.values()])]
        result = op(*args, **kwargs)
        outputs = [log.block_of(tensor, module, is_new=True) for tensor in _stored(result)]
        if formula := self._formulas.get(op.overloadpacket):
            self.flops[module] += formula(*args, **kwargs, out_val=result)
        on_meta = bool(outputs) and outputs[0].device == "meta"
        if on_meta and self._like == "cuda" and (size := scratch_bytes(op, args, result)):
            log.add_scratch(size, "meta", module)
        if op is aten.add.Tensor and _could_sum_in_place(args[0], result):
            self._gradient_sum = inputs[0], outputs[0]
        return result

    def _settle_gradient_sum(self) -> None:
        """Autograd adds a gradient in place to one that nobody else holds, but never on meta."""
        if self._gradient_sum is not None:
            (earlier, total), self._gradient_sum = self._gradient_sum, None
            if earlier.end is not None and earlier.size == total.size:
                earlier.end = total.start


def _could_sum_in_place(earlier: Any, total: torch.Tensor) -> bool:
    in_backward = torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()
    return in_backward and isinstance(earlier, torch.Tensor) and earlier._base is None


def _decomposing_key(op: Op, args: Any) -> Any:
    """In inference mode, composite ops such as ``linear`` arrive whole."""
    name = op.name()
    if op.namespace == "prim" or not torch._C._dispatch_has_kernel(name):
        return None
    if not _compat.has_kernel(name, "CompositeImplicitAutograd"):
        return None
    device = next((tensor.device.type for tensor in tensors_in(args)), "cpu")
    backend = {"meta": "Meta", "cpu": "CPU", "cuda": "CUDA"}.get(device)
    if backend is None or not _compat.has_kernel(name, backend):
        return Key.CompositeImplicitAutograd
    return Key.Meta if device == "meta" and op in IMITATED_COMPOSITES else None


@contextmanager
def measure(model: torch.nn.Module) -> Iterator[Measurement]:
    """Count the FLOPs and peak memory of the block, the model's own tensors included.

    If the patches are off, they are enabled for the block.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"measure() needs a torch.nn.Module, not {type(model).__name__}")
    with ExitStack() as hooks:
        if imitated_device() is None:
            hooks.enter_context(enable())
        recorder = _Recorder(model)
        recorder.install(hooks, model)
        yield Measurement(recorder)
