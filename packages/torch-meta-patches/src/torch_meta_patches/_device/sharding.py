"""Lets FSDP2 and DTensor run one rank of a job on meta, over PyTorch's fake process group."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .. import _compat

_META = torch.device("meta")


class _Stream(torch.cpu.Stream):
    stream_id = device_index = device_type = 0


class _AllReduceStream(_Stream):
    def record_event(self) -> Any:
        """The CPU's gives None, which hybrid sharding accepts from no other device."""
        return torch.cpu.Event()


# The CPU's streams and events do nothing, which suits meta, and a GPU that is not there.
_IDLE_DEVICE = SimpleNamespace(**vars(torch.cpu) | {"current_stream": lambda *_: _Stream()})
_ALL_REDUCE_STREAM = _AllReduceStream()


class _ThreadState(threading.local):
    is_planning = False


_thread = _ThreadState()


def is_planning() -> bool:
    """Whether DTensor is trying an op on whole tensors, only to learn how to shard it."""
    return _thread.is_planning


@functools.cache
def is_distributed(tensor_type: Any) -> bool:
    if not dist.is_available():
        return False
    return issubclass(tensor_type, _compat.distributed_tensor_types())


def parameter_shards(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """FSDP's shards and their modules, which do not show them while they hold the whole."""
    for group in _compat.fsdp_groups(model):
        for parameter in group.fsdp_params:
            yield _compat.fsdp_module_of(parameter), parameter.sharded_param


def _is_simulated() -> bool:
    return dist.is_initialized() and dist.get_backend() == "fake"


def _plan(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, _thread.is_planning = _thread.is_planning, True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.is_planning = before


def _device_handle(original: Callable[..., Any], device_type: str = "cuda") -> Any:
    handle = original(device_type)
    if _is_simulated() and (handle is None or not handle.is_available()):
        return _IDLE_DEVICE
    return handle


def _device_of_mesh(original: Callable[..., torch.device], mesh: Any) -> torch.device:
    handle = _compat.DEVICE_HANDLE.get()(mesh.device_type)
    return _META if handle is _IDLE_DEVICE else original(mesh)


def _start_on_meta(original: Callable[..., None], state: Any) -> None:
    """Only the first forward shows that the parameters are to stay on meta."""
    fsdp = _compat.FsdpState(state)
    if not fsdp.has_started() and _is_simulated():
        groups = fsdp.groups()
        parameters = [parameter for group in groups for parameter in group.fsdp_params]
        if parameters and all(parameter.sharded_param.is_meta for parameter in parameters):
            fsdp.move_to(_META, _IDLE_DEVICE)
            for group in groups:
                group.device, group.device_handle = _META, _IDLE_DEVICE
            for parameter in parameters:
                parameter.device = _META
    original(state)
    if fsdp.device() == _META and _is_simulated():
        # No other stream may give events: FSDP would wait for them on a real accelerator.
        fsdp.set_all_reduce_stream(_ALL_REDUCE_STREAM)


def _follow_conversion(original: Callable[..., None], parameter: Any) -> None:
    """After ``model.to(dtype)``, stock goes on gathering the old shard if the new is on meta."""
    original(parameter)
    if _compat.has_stale_meta_shard(parameter) and _is_simulated():
        _compat.adopt_current_shard(parameter)


def _refuse_meta_parameters(original: Callable[..., None], group: Any) -> None:
    if not (group.device == _META and _is_simulated()):
        original(group)


def install(patches: ExitStack) -> None:
    if not dist.is_available():
        return
    hooks: list[tuple[_compat.Hook, Callable[..., Any]]] = [
        (_compat.DEVICE_HANDLE, _device_handle),
        (_compat.DEVICE_OF_MESH, _device_of_mesh),
        (_compat.FSDP_FIRST_FORWARD, _start_on_meta),
        (_compat.FSDP_RESET_SHARD, _follow_conversion),
        (_compat.FSDP_REFUSE_META, _refuse_meta_parameters),
        (_compat.PLAN_SHARDING, _plan),
        # The one propagator bound the stock method into its cache when it was made.
        (_compat.PLAN_SHARDING_CACHED, _plan),
    ]
    for hook, around in hooks:
        patches.enter_context(hook.wrapped(around))
