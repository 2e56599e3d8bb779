"""Private torch names that the package relies on, and what differs between versions."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ._shared.patching import require, wrapped

Function = TypeVar("Function", bound=Callable[..., Any])
Op = torch._ops.OpOverload
Key: Any = torch._C.DispatchKey
aten = torch.ops.aten


@functools.cache
def find_op(name: str) -> Op:
    """The op for a dispatcher name such as ``aten::add.Tensor``."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def short_name(op: Op) -> str:
    return op.overloadpacket.__name__


def aten_op_names() -> list[str]:
    names = require("torch._C", "_dispatch_get_all_op_names")()
    return [name for name in names if name.startswith("aten::")]


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def call_kernel(op: Op, key: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(key, *args, **kwargs)


def in_fake_kernel() -> bool:
    """Fake tensors of every device borrow the meta kernels, and must get the stock ones."""
    return torch._C._meta_in_tls_dispatch_include()


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_custom_op_stand_in() -> bool:
    """Whether a custom op's fake kernel is running; the values that it makes mean nothing."""
    fake_impl = torch._library.fake_impl
    return fake_impl.global_ctx_getter is not fake_impl.get_none


def is_plain(tensor: torch.Tensor) -> bool:
    """False for the tensors that the compiler traces with, and other wrappers."""
    return not torch._C._dispatch_keys(tensor).has(Key.Python) and not (
        torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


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


def never_compiled(function: Function) -> Function:
    """Keep Dynamo from compiling a function, and what it calls, when eager code reaches it.

    Unlike ``torch.compiler.disable`` this costs nothing per call and still allows inlining.
    """
    frames = require("torch._C._dynamo", "eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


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
