"""Lets FSDP2 and DTensor run one rank of a job on meta, over PyTorch's fake process group."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .._compat import fsdp_groups
from .._shared.patching import require, wrapped

_FSDP = "torch.distributed.fsdp._fully_shard"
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
    pending = require("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return issubclass(tensor_type, (require("torch.distributed.tensor", "DTensor"), pending))


def parameter_shards(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """FSDP's shards and their modules, which do not show them while they hold the whole."""
    for group in fsdp_groups(model):
        for parameter in group.fsdp_params:
            yield parameter._module_info.module, parameter.sharded_param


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
    handle = require("torch.distributed.device_mesh", "_get_device_handle")(mesh.device_type)
    return _META if handle is _IDLE_DEVICE else original(mesh)


def _start_on_meta(original: Callable[..., None], state: Any) -> None:
    """Only the first forward shows that the parameters are to stay on meta."""
    if state._is_root is None and _is_simulated():
        groups = fsdp_groups(state._modules[0])
        parameters = [parameter for group in groups for parameter in group.fsdp_params]
        if parameters and all(parameter.sharded_param.is_meta for parameter in parameters):
            state._device, state._device_handle = _META, _IDLE_DEVICE
            for group in groups:
                group.device, group.device_handle = _META, _IDLE_DEVICE
            for parameter in parameters:
                parameter.device = _META
    original(state)
    if state._device == _META and _is_simulated():
        # No other stream may give events: FSDP would wait for them on a real accelerator.
        state._comm_ctx.all_reduce_stream = _ALL_REDUCE_STREAM


def _follow_conversion(original: Callable[..., None], parameter: Any) -> None:
    """After ``model.to(dtype)``, stock goes on gathering the old shard if the new is on meta."""
    original(parameter)
    shard = parameter.sharded_param._local_tensor
    is_stale = shard.untyped_storage() is not parameter._sharded_param_data.untyped_storage()
    if shard.is_meta and is_stale and _is_simulated():
        size = parameter.padded_sharded_param_size.numel()
        flat = shard.detach().view(-1)
        parameter._sharded_param_data = flat if flat.numel() == size else flat.new_empty(size)
        parameter._sharding_spec = parameter.sharded_param._spec


def _refuse_meta_parameters(original: Callable[..., None], group: Any) -> None:
    if not (group.device == _META and _is_simulated()):
        original(group)


def install(patches: ExitStack) -> None:
    if not dist.is_available():
        return
    propagator = "torch.distributed.tensor._sharding_prop"
    hooks: list[tuple[str, str, Callable[..., Any]]] = [
        ("torch.distributed.device_mesh", "_get_device_handle", _device_handle),
        (f"{_FSDP}._fsdp_init", "_get_device_from_mesh", _device_of_mesh),
        (f"{_FSDP}._fsdp_state", "FSDPState._lazy_init", _start_on_meta),
        (f"{_FSDP}._fsdp_param", "FSDPParam.reset_sharded_param", _follow_conversion),
        (
            f"{_FSDP}._fsdp_param_group",
            "FSDPParamGroup._validate_no_meta_params",
            _refuse_meta_parameters,
        ),
        (propagator, "ShardingPropagator.propagate_op_sharding_non_cached", _plan),
    ]
    for module, path, around in hooks:
        require(module, path)
        owner, _, name = path.rpartition(".")
        patches.enter_context(wrapped(require(module, owner), name, around))
    # The one propagator bound the stock method into its cache when it was made.
    instance = require("torch.distributed.tensor", "DTensor._op_dispatcher.sharding_propagator")
    patches.enter_context(wrapped(instance, "propagate_op_sharding", _plan))
