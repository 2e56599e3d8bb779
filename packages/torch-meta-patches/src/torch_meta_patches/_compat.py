"""Private torch names that the package relies on, and what differs between versions."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.attention

from ._shared.patching import LazyName, require, wrapped

Function = TypeVar("Function", bound=Callable[..., Any])
Op = torch._ops.OpOverload
Key: Any = torch._C.DispatchKey
aten = torch.ops.aten
bindings = torch._C
Convolution = torch.nn.modules.conv._ConvNd
DispatchMode: Any = require("torch.utils._python_dispatch", "TorchDispatchMode")
FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"


class Hook(LazyName):
    """A function to wrap."""

    def wrapped(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return wrapped(*self.place(), around)


AUTOCAST_AVAILABLE = Hook("torch._C", "_is_autocast_available")
CUSTOM_OP_WROTE = Hook("torch._library.custom_ops", "increment_version")
DESCRIBE_CACHED_GRAPH = Hook("torch._inductor.codecache", "FxGraphHashDetails.__init__")
DTYPE_TO_TYPE = Hook("torch._prims_common", "dtype_to_type")
ELEMENTWISE_DTYPES = Hook("torch._prims_common", "elementwise_dtypes")
FOREACH_DEVICES = Hook("torch.utils._foreach_utils", "_get_foreach_kernels_supported_devices")
FUSED_OPTIMIZER_DEVICES = Hook("torch.utils._foreach_utils", "_get_fused_kernels_supported_devices")
UNSUPPORTED_TYPE_CHECK = Hook(
    "torch._inductor.pattern_matcher", "fallback_node_due_to_unsupported_type"
)


# Ops and the dispatcher


@functools.cache
def find_op(name: str) -> Op:
    """The op for a dispatcher name such as ``aten::add.Tensor``."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def short_name(op: Op) -> str:
    return op.overloadpacket.__name__


def schema_of(op: Op) -> torch.FunctionSchema:
    return op._schema


def takes_numbers_as_tensors(op: Op) -> bool:
    return torch._C._should_allow_numbers_as_tensors(short_name(op))


def is_in_dispatcher(op: Op) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def aten_op_names() -> list[str]:
    names = require("torch._C", "_dispatch_get_all_op_names")()
    return [name for name in names if name.startswith("aten::")]


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def call_kernel(op: Op, key: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(key, *args, **kwargs)


def key_excluded(key: Any) -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def set_key_included(key: Any, included: bool) -> None:
    """For this thread alone."""
    torch._C._dispatch_tls_set_dispatch_key_included(key, included)


def in_fake_kernel() -> bool:
    """Fake tensors of every device borrow the meta kernels, and must get the stock ones."""
    return torch._C._meta_in_tls_dispatch_include()


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def active_dispatch_modes() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


class AttentionRules(NamedTuple):
    """What the fused kernels take from torch 2.14 on."""

    unbatched: bool
    one_key_head: bool
    grouped_efficient: bool


@functools.cache
def attention_rules() -> AttentionRules:
    """The CPU shares the first two rules with CUDA, and the third shows in a meta kernel."""
    math = torch.nn.attention.SDPBackend.MATH
    with unobserved(), torch.nn.attention.sdpa_kernel([math, math.FLASH_ATTENTION]):
        query, key = (torch.empty(1, n, 8, 8, dtype=torch.float32, device="cpu") for n in (2, 1))
        unbatched = torch._fused_sdp_choice(query[0], query[0], query[0]) != math.value
        one_key_head = torch._fused_sdp_choice(query, key, key) != math.value
        backward = require(
            "torch._meta_registrations", "meta__scaled_dot_product_efficient_backward"
        )
        query, key = query.to("meta"), key.to("meta")
        gradients = backward(query, query, key, key, None, query, *[None] * 3, 0.0, [True] * 4)
    return AttentionRules(unbatched, one_key_head, gradients[1].shape == key.shape)


def select_convolution_backend(*args: Any) -> None:
    torch._C._select_conv_backend(*args)


def in_custom_op_stand_in() -> bool:
    """Whether a custom op's fake kernel is running; the values that it makes mean nothing."""
    fake_impl = torch._library.fake_impl
    return fake_impl.global_ctx_getter is not fake_impl.get_none


@contextmanager
def unobserved() -> Iterator[None]:
    """Run our own work on the CPU where no mode, autocast or autograd sees it."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


@contextmanager
def registered(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Register aten kernels. ``torch.library`` refuses some, such as Meta ones for composites."""
    library = require("torch._C", "_dispatch_library")("IMPL", "aten", "", __file__, 0)
    try:
        for name, kernel in kernels.items():
            library.impl(name, key, kernel, False)
        _forget_resolved_kernels(key, kernels)
        yield
    finally:
        library.reset()
        _forget_resolved_kernels(key, kernels)


def _forget_resolved_kernels(key: str, names: Mapping[str, object]) -> None:
    # The Python dispatcher, which the compiler uses, remembers where each key's kernel was.
    for name in names:
        find_op(name)._dispatch_cache.pop(getattr(Key, key), None)


def stock_meta_kernel(name: str) -> tuple[Callable[..., Any], bool] | None:
    """An op's present meta kernel and whether it is in Python; None if it cannot be wrapped.

    The dispatcher remembers one Python kernel for each op and key, so one that we override must
    be called directly, and one that a third party registered is out of reach.
    """
    entry = f"aten/{name.removeprefix('aten::')}/Meta"
    if entry in _python_meta_entries():
        return find_op(name).py_kernels[Key.Meta], True
    if entry in torch.library._impls:
        return None
    kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, Key.Meta)
    return functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(Key.Meta)), False


@functools.cache
def _python_meta_entries() -> set[str]:
    require("torch._C", "_dispatch_get_computed_kernel_for_dispatch_key")
    library = "_meta_lib_dont_use_me_use_register_meta._op_impls"
    return require("torch._meta_registrations", library)


# Tensors, modules and autograd


def is_plain(tensor: torch.Tensor) -> bool:
    """False for the tensors that the compiler traces with, and other wrappers."""
    return not torch._C._dispatch_keys(tensor).has(Key.Python) and not (
        torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def has_symbolic_layout(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values, whether or not they are coalesced."""
    return tensor._indices(), tensor._values()


def dtype_abbreviations() -> dict[torch.dtype, str]:
    return require("torch.utils._dtype_abbrs", "dtype_abbrs")


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table, so a change to it changes the module."""
    return module._parameters


def turns_autocast_on(region: torch.autocast) -> bool:
    return region._enabled


def running_node_number() -> int | None:
    """The number of the autograd node that is running, or None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


# Dynamo


def never_compiled(function: Function) -> Function:
    """Keep Dynamo from compiling a function, and what it calls, when eager code reaches it.

    Unlike ``torch.compiler.disable`` this costs nothing per call and still allows inlining.
    """
    frames = require("torch._C._dynamo", "eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextmanager
def wrapped_builtin(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Like ``wrapped``, for a function that Dynamo and TorchScript recognise by its identity.

    Dynamo inlines the wrapper and finds the original inside, so ``around`` must be traceable.
    """
    dynamo_handlers = _build_identity_tables()
    original = getattr(owner, name)
    script_builtins = require("torch.jit._builtins", "_get_builtin_table")()

    def load_original(load_object: Callable[[str], Any], dotted_name: str) -> Any:
        found = load_object(dotted_name)
        return original if found is wrapper else found

    with wrapped(owner, name, around):
        wrapper = never_compiled(getattr(owner, name))
        if id(original) in script_builtins:
            script_builtins[id(wrapper)] = script_builtins[id(original)]
        if original in dynamo_handlers:  # Dynamo rewrites new_tensor to whatever torch.tensor is.
            dynamo_handlers[wrapper] = dynamo_handlers[original]
        try:
            # Dynamo rebuilds its rules now and then, as when a process group starts.
            with wrapped(require("torch._dynamo.trace_rules"), "load_object", load_original):
                yield
        finally:
            script_builtins.pop(id(wrapper), None)
            dynamo_handlers.pop(wrapper, None)


@functools.cache
def _build_identity_tables() -> dict[Any, Any]:
    """These are built once, on first use, and must hold the stock functions."""
    require("torch.utils._device", "_device_constructors")()
    torch.overrides.get_ignored_functions()
    torch.overrides.get_overridable_functions()
    return require("torch._dynamo.variables.torch", "TorchInGraphFunctionVariable._get_handlers")()


@contextmanager
def dynamo_default(setting: str, value: object) -> Iterator[None]:
    """Change a Dynamo setting for every thread; ``config.patch`` is per thread from 2.13."""
    require("torch._dynamo.config", setting)
    config = require("torch._dynamo.config")
    unset = require("torch.utils._config_module", "_UNSET_SENTINEL")
    stock = config._config[setting]
    entry = copy.copy(stock)
    entry.default = value
    per_context = isinstance(stock.user_override, ContextVar)
    entry.user_override = ContextVar(setting, default=unset) if per_context else unset
    config._config[setting] = entry
    try:
        yield
    finally:
        config._config[setting] = stock


# Process groups, DTensor and FSDP2

_FSDP = "torch.distributed.fsdp._fully_shard"
DEVICE_HANDLE = Hook("torch.distributed.device_mesh", "_get_device_handle")
DEVICE_OF_MESH = Hook(f"{_FSDP}._fsdp_init", "_get_device_from_mesh")
FSDP_FIRST_FORWARD = Hook(f"{_FSDP}._fsdp_state", "FSDPState._lazy_init")
FSDP_RESET_SHARD = Hook(f"{_FSDP}._fsdp_param", "FSDPParam.reset_sharded_param")
FSDP_REFUSE_META = Hook(f"{_FSDP}._fsdp_param_group", "FSDPParamGroup._validate_no_meta_params")
PLAN_SHARDING = Hook(
    "torch.distributed.tensor._sharding_prop", "ShardingPropagator.propagate_op_sharding_non_cached"
)
PLAN_SHARDING_CACHED = Hook(
    "torch.distributed.tensor", "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding"
)


def distributed_tensor_types() -> tuple[type, ...]:
    pending = require("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return require("torch.distributed.tensor", "DTensor"), pending


def fake_store() -> Any:
    """Importing its module also registers the fake backend."""
    return require("torch.testing._internal.distributed.fake_pg", "FakeStore")()


def process_group_size(group: Any) -> int:
    """Ops take a group by name, as an object, or boxed for TorchScript."""
    if isinstance(group, str):
        group = require("torch.distributed.distributed_c10d", "_resolve_process_group")(group)
    elif isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return group.size()


def fsdp_groups(model: torch.nn.Module) -> list[Any]:
    """The groups of parameters that FSDP2 gathers together. In torch 2.11 a module has one."""
    groups: list[Any] = []
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state: Any = cast(Any, module)._get_fsdp_state()
            has_several = hasattr(state, "_fsdp_param_groups")
            groups += state._fsdp_param_groups if has_several else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


class FsdpState:
    """What FSDP2 keeps for one sharded module."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def has_started(self) -> bool:
        return self._state._is_root is not None

    def groups(self) -> list[Any]:
        return fsdp_groups(self._state._modules[0])

    def device(self) -> torch.device:
        return self._state._device

    def move_to(self, device: torch.device, handle: Any) -> None:
        self._state._device, self._state._device_handle = device, handle

    def set_all_reduce_stream(self, stream: Any) -> None:
        self._state._comm_ctx.all_reduce_stream = stream


def fsdp_module_of(parameter: Any) -> torch.nn.Module:
    return parameter._module_info.module


def has_stale_meta_shard(parameter: Any) -> bool:
    """Whether the shard is on meta, and is no longer the memory that FSDP2 gathers."""
    shard, gathered = parameter.sharded_param._local_tensor, parameter._sharded_param_data
    return shard.is_meta and shard.untyped_storage() is not gathered.untyped_storage()


def adopt_current_shard(parameter: Any) -> None:
    size = parameter.padded_sharded_param_size.numel()
    flat = parameter.sharded_param._local_tensor.detach().view(-1)
    parameter._sharded_param_data = flat if flat.numel() == size else flat.new_empty(size)
    parameter._sharding_spec = parameter.sharded_param._spec
