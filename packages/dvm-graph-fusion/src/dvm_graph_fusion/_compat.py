"""Private torch names that may differ between the supported versions."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ._shared.patching import require


def without_tensor_modes() -> contextlib.AbstractContextManager[Any]:
    return require("torch.utils._python_dispatch", "_disable_current_modes")()


def reinterpret_tensor() -> Callable[..., torch.Tensor]:
    """``(tensor, shape, strides, offset=0)``: the same memory, without autograd's view tracking."""
    return require("torch", "_C._dynamo.guards._reinterpret_tensor")


def direct_allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """``(shape, strides, dtype)``: ``empty_strided`` without the dispatcher."""
    return require("torch", f"_C._dynamo.guards._empty_strided_{device_type}")


def current_raw_stream() -> Callable[[int], int]:
    return require("torch", "_C._cuda_getCurrentRawStream")


def statically_true(condition: Any) -> bool:
    """Whether a condition on sizes always holds. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    return require("torch.fx.experimental.symbolic_shapes", "statically_known_true")(condition)


def size_hint(size: Any, unknown: int = 1024) -> int:
    """A size's value in the example that is being compiled, or a stand-in."""
    if isinstance(size, int):
        return size
    return size.node.hint if size.node.hint is not None else unknown


def is_fake(value: Any) -> bool:
    return type(value) is require("torch._subclasses.fake_tensor", "FakeTensor")


def is_functional(value: Any) -> bool:
    return type(value) is require("torch._subclasses.functional_tensor", "FunctionalTensor")


def is_plain_tensor(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_fake(tensor)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.layout is torch.strided and not (is_lazy or tensor.is_nested)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a subclass that wraps other tensors, such as DTensor, is made of."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    members = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [member for member in members if isinstance(member, torch.Tensor)]


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tracing_context() -> Any:
    """None outside a compile."""
    return require("torch._guards", "TracingContext").try_get()


def _shape_env() -> Any:
    context = _tracing_context()
    return context and context.fake_mode and context.fake_mode.shape_env


def belongs_to_compiled_graph(value: Any) -> bool:
    """Whether it is a fake tensor of the graph that is being compiled."""
    context = _tracing_context()
    return is_fake(value) and context is not None and value.fake_mode is context.fake_mode


def float_inputs() -> set[Any]:
    """The symbols of the Python floats that are inputs of the graph that is being compiled."""
    if not (shape_env := _shape_env()):
        return set()
    symbols = require("torch.utils._sympy.symbol")
    is_constant = require("torch._dynamo.symbolic_convert", "TensorifyState.should_specialize")
    return {
        symbol
        for symbol in shape_env.var_to_range
        if symbols.symbol_is_type(symbol, symbols.SymT.FLOAT) and not is_constant(str(symbol))
    }


def tensor_numbers() -> dict[Any, Any]:
    """The symbols that stand for the values of zero-dimensional inputs, and their sources."""
    item = require("torch._dynamo.source", "CallMethodItemSource")
    known = _shape_env().var_to_sources if _shape_env() else {}
    return {symbol: found[0] for symbol, found in known.items() if isinstance(found[0], item)}


def guard_input(symbol: Any, source: Any) -> None:
    """Have Dynamo check at each call what tracing assumed of this number."""
    shape_env = _shape_env()
    make = shape_env.create_symintnode if symbol.is_integer else shape_env.create_symfloatnode
    tracked = require("torch._dynamo.variables.builder", "TrackedFake")
    shape_env.tracked_fakes.append(tracked(make(symbol, hint=None), source, None))


def source_reader() -> Callable[[Any], Any] | None:
    """Gives a source's value in the frame that Dynamo is compiling, if there is one."""
    tracer = getattr(require("torch._dynamo.symbolic_convert", "tls"), "current_tx", None)
    if tracer is None or _tracing_context() is None:
        return None
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    helpers = dict(require("torch._dynamo.guards", "_get_closure_vars")())
    known: dict[Any, Any] = {}
    return lambda source: source.get_value(scope, helpers, known)


def guarded_constants() -> list[Any]:
    """The sources of the values that Dynamo compares with ``==`` at each call."""
    builder = require("torch._dynamo.guards", "GuardBuilder")
    guards = _tracing_context().guards_context.dynamo_guards
    kinds = builder.CONSTANT_MATCH, builder.EQUALS_MATCH
    return [guard.originating_source for guard in guards if guard.inner_create_fn() in kinds]


def guarded_float_sources() -> list[Any]:
    """Those of the floats that were traced as symbols, and whose values tracing has looked at."""
    if not (shape_env := _shape_env()):
        return []
    guarded = {symbol for symbol in guarded_symbols() if not symbol.is_integer}
    return [found[0] for symbol, found in shape_env.var_to_sources.items() if symbol in guarded]


def guard_equality(source: Any) -> None:
    equals = require("torch._dynamo.guards", "GuardBuilder").EQUALS_MATCH
    require("torch._dynamo.guards", "install_guard")(source.make_guard(equals))


def takes_list(module: torch.nn.Module) -> bool:
    """Whether it wraps a graph whose inputs were nested. Compiled, it takes them in one list."""
    return isinstance(module, require("torch._dynamo.utils", "GmWrapper"))


def with_other_forward(
    change: Callable[[Any, Any], Any], build: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call ``AOTDispatchAutograd.post_compile``, its forward now ``change(forward, metadata)``."""
    first, *rest = args
    if "fw_metadata" in kwargs:
        return build(change(first, kwargs["fw_metadata"]), *rest, **kwargs)
    forward = change(first.compiled_fw_func, first.fw_metadata)
    return build(dataclasses.replace(first, compiled_fw_func=forward))


def guarded_symbols() -> set[Any]:
    """Those whose values tracing has looked at."""
    shape_env = _shape_env()
    guarded = {symbol for guard in shape_env.guards for symbol in guard.expr.free_symbols}
    return guarded | shape_env.replacements.keys()


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_transforming() -> bool:
    """Whether something else, such as vmap or a tracer, wants to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def what_watches_ops() -> str | None:
    """Anything in this thread that would notice if other ops ran than eager's."""
    if is_transforming():
        return "a dispatch mode, a tracer or torch.func is on"
    if torch._C._len_torch_function_stack() and default_device_of_mode() is None:
        return "a torch function mode is on"
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return "hooks on saved tensors are on, as under checkpointing"
    if torch._C.is_anomaly_enabled():
        return "anomaly mode is on"
    if torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return "torch.compile is on"
    if torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing():
        return "a CUDA graph is being captured"
    return None


def default_device_of_mode() -> torch.device | None:
    """If the only function mode is that of ``torch.device`` or ``set_default_device``."""
    if torch._C._len_torch_function_stack() != 1:
        return None
    mode = FUNCTION_MODES.top()
    return mode.device if type(mode).__module__ == "torch.utils._device" else None


class ModeStack(NamedTuple):
    """Entering a mode the public way sets flags that every thread sees, and imports Dynamo."""

    push: Callable[[Any], None]
    pop: Callable[[], Any]
    size: Callable[[], int]
    at: Callable[[int], Any]

    def top(self) -> Any:
        return self.at(self.size() - 1) if self.size() else None


FUNCTION_MODES = ModeStack(
    torch._C._push_on_torch_function_stack,
    torch._C._pop_torch_function_stack,
    torch._C._len_torch_function_stack,
    torch._C._get_function_stack_at,
)
DISPATCH_MODES = ModeStack(
    torch._C._push_on_torch_dispatch_stack,
    functools.partial(torch._C._pop_torch_dispatch_stack, None),
    torch._C._len_torch_dispatch_stack,
    torch._C._get_dispatch_stack_at,
)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.


def run_whole(op: Any, args: Any, kwargs: Any) -> Any:
    """From a dispatch mode's handler, where a kernel's own lazy conjugates would be ignored."""
    excluding, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        return op(*args, **kwargs)


def arrives_whole(op: Any, args: Any) -> bool:
    """Whether it is a composite op, which autograd's layer would have taken apart."""
    kernels = _own_kernels(op)
    if kernels is None:
        return False
    tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    return tensor is None or torch._C._dispatch_key_for_device(tensor.device.type) not in kernels


@functools.cache
def _own_kernels(op: Any) -> list[str] | None:
    """The devices on which a composite op is not; or None for any other op."""
    if not isinstance(op, torch._ops.OpOverload):
        return None
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or not has_kernel("CompositeImplicitAutograd"):
        return None
    return [key for key in ("CPU", "CUDA", "Meta", "PrivateUse1") if has_kernel(key)]


def run_parts(op: Any, mode: Any, args: Any, kwargs: Any) -> Any:
    """From a dispatch mode's handler: runs a composite op so that the mode sees its parts."""
    # Its parts must be tracked as views and writes, unless the op itself already is.
    is_tracked = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")
    with contextlib.nullcontext() if is_tracked else torch.overrides.enable_reentrant_dispatch():
        DISPATCH_MODES.push(mode)
        try:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            DISPATCH_MODES.pop()


def tensor_check(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether tensors have the examples' types, dispatch keys, layouts and ``requires_grad``."""
    guards = require("torch", "_C._dynamo.guards.TensorGuards")
    return guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_ordinary(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not has_plain_memory(tensor):
        return False
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def operation_namespaces() -> list[Any]:
    """All their functions go through ``__torch_function__``."""
    return [
        torch._C._VariableFunctions,
        *(getattr(torch._C, n) for n in ("_nn", "_fft", "_linalg", "_special", "_sparse")),
    ]


def operator_types() -> tuple[type, ...]:
    return torch._ops.OpOverload, torch._ops.OpOverloadPacket, type(torch._C._VariableFunctions)


def tensor_classes() -> tuple[type, ...]:
    return torch._C.TensorBase, torch._C._TensorMeta, torch._C._FunctionBase


def float32_precision_getter(op: str) -> Callable[[], str]:
    return functools.partial(torch._C._get_fp32_precision_getter, "cuda", op)


def cpu_matmul_precision() -> str:
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul")


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_sums_in_blocks() -> bool:
    """That of later versions adds a product's terms one by one, so its error grows with them.

    A probe would not show it for certain, as threads may share a sum.
    """
    major, minor, *_ = torch.__version__.split(".")
    return (int(major), int(minor)) <= (2, 13)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """It takes ordinary tensors, and keeps no packed copy of the weight."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def has_autocast(device_type: str) -> bool:
    return device_type in torch._C._autocast_supported_devices() or hasattr(torch, device_type)


is_any_autocast_on = torch._C._is_any_autocast_enabled


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast() if is_any_autocast_on() else contextlib.nullcontext()


def saving_through(pack: Callable[[torch.Tensor], Any]) -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved)


def gradients(outputs: Any, inputs: Any, tangents: Any) -> tuple[torch.Tensor | None, ...]:
    """``torch.autograd.grad``, whose checks of the tangents import sympy."""
    run = torch.autograd.Variable._execution_engine.run_backward
    return run(tuple(outputs), tuple(tangents), False, False, tuple(inputs), True, False)


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def profiler_range(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(name)


@functools.cache
def flexible_layout_tag() -> Any:
    return require("torch", "Tag.flexible_layout")


def inductor_compiles_ahead_of_time() -> bool:
    return require("torch._inductor.virtualized", "V").aot_compilation is True


def inductor_writes_cpp_wrapper() -> bool:
    return bool(require("torch._inductor.config").cpp_wrapper) or inductor_compiles_ahead_of_time()
