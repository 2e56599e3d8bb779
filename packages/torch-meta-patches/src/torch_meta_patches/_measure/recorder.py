"""Watches every op of a block, and writes down its FLOPs, memory and communication."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._compat import Key, Op, aten
from .._device import sharding
from .._device.imitation import IMITATED_COMPOSITES, imitated_device
from .._dispatch.interception import Arguments, Keywords, tensors_in
from .._shared.patching import wrapped
from . import communication, flops, stand_ins
from .attribution import ModuleAttribution
from .cuda_scratch import scratch_bytes
from .memory import Block, MemoryLog

# On a device they hand back their input. Their meta kernels make a new tensor.
_IDENTITIES = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")


@dataclass
class Record:
    modules: list[str]
    log: MemoryLog = field(default_factory=MemoryLog)
    flops: collections.Counter[str] = field(default_factory=collections.Counter)
    traffic: communication.Traffic = field(default_factory=collections.Counter)
    recorder: "Recorder | None" = None
    """None once the block has ended."""


def stored(value: Any) -> Iterator[torch.Tensor]:
    """The tensors that own the memory: wrapper subclasses keep theirs inside."""
    for tensor in tensors_in(value):
        if hasattr(tensor, "__tensor_flatten__"):
            yield from stored([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif tensor.is_sparse:
            yield from _compat.sparse_parts(tensor)
        elif tensor.layout == torch.strided:
            yield tensor


def held_by(holder: Any) -> list[torch.Tensor]:
    """The tensors in containers, and in the attributes of objects such as KV caches."""
    found, pending, seen = [], [holder], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, Mapping):
            pending.extend(value.values())
        elif isinstance(value, list | tuple | set | collections.deque):
            pending.extend(value)
        elif hasattr(value, "__dict__") and not callable(value):
            pending.extend(vars(value).values())
    return found


class Recorder(_compat.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._modules = ModuleAttribution(model, self._label_parameters)
        self.record = Record(list(self._modules.names.values()), recorder=self)
        self._log = self.record.log
        self._formulas = flops.formulas()
        self._like = imitated_device()
        self._hooks = ExitStack()
        self._owners = WeakIdKeyDictionary()
        self._gradient_sum: tuple[Block, Block] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def install(self, hooks: ExitStack, model: torch.nn.Module) -> None:
        hooks.enter_context(self._hooks)
        self._label_weights(model)
        self._modules.install(hooks)
        hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        hooks.enter_context(wrapped(torch.UntypedStorage, "resize_", self._resize_storage))
        hooks.callback(self._finish, model)
        hooks.enter_context(self)

    def _finish(self, model: torch.nn.Module) -> None:
        self._label_weights(model)  # Lazy modules have theirs only now.
        self._log.stop()
        self.record.recorder = None

    def _label(self, value: Any, kind: str, module: str) -> None:
        for tensor in stored(value):
            block = self._log.block_of(tensor, module)
            if block.kind == "activations":
                block.kind, block.module = kind, module

    def include(self, holder: object) -> None:
        if isinstance(holder, torch.optim.Optimizer):
            self._label_optimizer_state(holder)
        elif isinstance(holder, torch.nn.Module):
            self._label_weights(holder)
        elif isinstance(holder, list | tuple):
            for member in holder:
                self.include(member)
        elif isinstance(holder, Mapping) or hasattr(holder, "__dict__"):
            self._label(held_by(holder), "activations", "")
        else:
            raise TypeError(f"cannot include a {type(holder).__name__}, which holds no tensors")

    def _label_weights(self, model: torch.nn.Module) -> None:
        names = self._modules.names
        for module in model.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._label_weight(tensor, names.get(id(module), ""))
        for module, shard in sharding.parameter_shards(model):
            self._label_weight(shard, names.get(id(module), ""))

    def _label_parameters(self, module: torch.nn.Module, name: str) -> None:
        """After each forward, since FSDP swaps in the parameters that it has gathered."""
        for tensor in _compat.own_parameters(module).values():
            if isinstance(tensor, torch.nn.Parameter):
                self._label_weight(tensor, name)

    def _label_weight(self, tensor: torch.Tensor, module: str) -> None:
        if tensor in self._owners or is_lazy(tensor):
            return
        self._owners[tensor] = module
        self._label(tensor, "weights", module)
        if tensor.is_leaf:
            self._label_gradient(tensor)
            if tensor.requires_grad:
                hook = tensor.register_post_accumulate_grad_hook(self._label_gradient)
                self._hooks.enter_context(hook)

    def _label_gradient(self, parameter: torch.Tensor) -> None:
        self._label(parameter.grad, "gradients", self._owners[parameter])

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_watching():
            self._label_optimizer_state(optimizer)

    def _label_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            for tensor in stored(parameter):
                self._label(held_by(state), "optimizer", self._log.block_of(tensor, "").module)

    def _is_watching(self) -> bool:
        """Global hooks fire on every thread. Those of the backward pass inherit the mode."""
        return self in _compat.active_dispatch_modes() and not _compat.in_fake_mode()

    def _resize_storage(self, resize: Callable[..., Any], storage: Any, size: int) -> Any:
        """No op is dispatched for this, and it is how FSDP frees and restores weights."""
        if not self._is_watching():
            return resize(storage, size)
        module = self._modules.current()
        self._log.follow(storage, torch.uint8, module)
        result = resize(storage, size)
        self._log.now += 1
        self._log.follow(storage, torch.uint8, module)
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Op) or sharding.is_planning() or _compat.in_fake_mode():
            return op(*args, **kwargs)
        if any(map(sharding.is_distributed, types)):
            return NotImplemented  # It comes back as this rank's ops and collectives.
        if (key := _decomposing_key(op, args)) is not None:
            with self:
                return _compat.call_kernel(op, key, *args, **kwargs)
        if op.name() in _IDENTITIES and args[0].is_meta:
            return args[0]
        return self._run(op, args, kwargs)

    def _run(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        self._settle_gradient_sum()
        log, module = self._log, self._modules.current()
        log.now += 1
        tensors = list(stored([*args, *kwargs.values()]))
        inputs = [log.block_of(t, module, is_new=op is aten.lift_fresh.default) for t in tensors]
        result = op(*args, **kwargs)
        stand_ins.follow_copy(op, tensors, result)
        outputs = [log.block_of(tensor, module, is_new=True) for tensor in stored(result)]
        if result is None:  # It works in place, and may have resized what it wrote.
            for tensor in tensors:
                log.block_of(tensor, module)
        scratch = 0
        if formula := self._formulas.get(op.overloadpacket):
            self.record.flops[module] += formula(*args, **kwargs, out_val=result)
            scratch += stand_ins.unpacked_bytes(tensors)
        if outputs and outputs[0].device == "meta" and self._like == "cuda":
            scratch += scratch_bytes(op, args, result)
        if scratch:
            log.add_scratch(scratch, "meta", module)
        if op.namespace in communication.NAMESPACES:
            communication.count(self.record.traffic, op, args, kwargs, result)
        if op is aten.add.Tensor and _could_sum_in_place(args[0]):
            self._gradient_sum = inputs[0], outputs[0]
        return result

    def _settle_gradient_sum(self) -> None:
        """Autograd adds a gradient in place to one that nobody else holds, but never on meta."""
        if self._gradient_sum is not None:
            (earlier, total), self._gradient_sum = self._gradient_sum, None
            if earlier.end is not None and earlier.size == total.size:
                earlier.end = total.start


def _could_sum_in_place(earlier: Any) -> bool:
    in_backward = _compat.running_node_number() is not None and not torch.is_grad_enabled()
    return in_backward and isinstance(earlier, torch.Tensor) and _compat.base_of(earlier) is None


@functools.cache
def _is_composite(op: Op) -> bool:
    if op.namespace == "prim" or not _compat.is_in_dispatcher(op):
        return False
    return _compat.has_kernel(op.name(), "CompositeImplicitAutograd")


def _decomposing_key(op: Op, args: Any) -> Any:
    """In inference mode, composite ops such as ``linear`` arrive whole."""
    if not _is_composite(op):
        return None
    device = next((tensor.device.type for tensor in tensors_in(args)), "cpu")
    backend = {"meta": "Meta", "cpu": "CPU", "cuda": "CUDA"}.get(device)
    if backend is None or not _compat.has_kernel(op.name(), backend):
        return Key.CompositeImplicitAutograd
    return Key.Meta if device == "meta" and op in IMITATED_COMPOSITES else None
