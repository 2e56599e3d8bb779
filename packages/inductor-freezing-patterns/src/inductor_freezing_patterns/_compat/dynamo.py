"""Dynamo. A trace is its OutputGraph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .lookup import hook

IS_PARAMETER_FREEZING = hook("_dynamo.utils", "is_parameter_freezing")
CALL_BACKEND = hook("_dynamo.output_graph", "_call_user_compiler", "OutputGraph")
RESET = hook("_dynamo", "reset")

_add_epilogue_guard = hook("_dynamo.guards", "add_epilogue_lambda_guard", "RootGuardManager")
_attribute_source = hook("_dynamo.source", "AttrSource")
_current_translator = hook("_dynamo.symbolic_convert", "current_tx", "InstructionTranslator")
_global_state_source = hook("_dynamo.source", "GlobalStateSource")
_guard_builder = hook("_dynamo.guards", "GuardBuilder")
_inner_names_source = hook("_dynamo.source", "SubclassAttrListSource")
_is_constant_source = hook("_dynamo.source", "is_constant_source")
_install_guard = hook("_dynamo.guards", "install_guard")


@functools.cache
def untraced(function: Callable[..., Any]) -> Any:
    """For finalizers, which the collector may call while Dynamo is watching for frames."""
    return torch.compiler.disable(function)


def current_trace() -> Any:
    try:
        return _current_translator().output
    except AttributeError:
        return None


def is_inductor_inference(trace: Any) -> bool:
    """Whether the frame was entered without gradients, and goes to an Inductor that may freeze."""
    backend = trace.compiler_fn
    if trace.export or trace.package or getattr(backend, "_compiler_name", None) != "inductor":
        return False
    user_options = getattr(backend._torchdynamo_orig_backend, "config", {})
    _, had_gradients = trace.tracing_context.global_context.global_state["grad_enabled"]
    return not had_gradients and user_options.get("freezing", True)


def cache_slots_left(trace: Any) -> int:
    """How many more graphs the frame may have, counting this one."""
    earlier = getattr(trace.dynamo_compile_id, "frame_compile_id", None) or 0
    # The first compile is frozen however low the limit is.
    return torch._dynamo.config.recompile_limit - earlier if earlier else 1 << 30


def has_sharded_weights(trace: Any) -> bool:
    sources = (trace.param_name_to_source or {}).values()
    return any(source.guard_source.is_fsdp_module() for source in sources)


def weights_by_name(trace: Any, gm: GraphModule) -> dict[str, tuple[torch.Tensor, Any]]:
    """The graph's tensor attributes that each call finds in the model, with their sources."""
    tensors = dict([*gm.named_parameters(), *gm.named_buffers()])
    return {
        name: (tensors[name], source)
        for name, source in (trace.param_name_to_source or {}).items()
        if name in tensors and not _is_constant_source(source)
    }


def guard_identities(trace: Any, gm: GraphModule) -> None:
    """Dynamo checks only the shape of a tensor that an unfrozen compile has seen before."""
    for tensor, source in weights_by_name(trace, gm).values():
        if getattr(tensor, "_dynamo_static_input_type", None) == "unguarded":
            _guard_identity(source)
        _guard_contents(tensor, source)


def _guard_contents(tensor: Any, source: Any) -> None:
    """A subclass, such as a quantised weight, can be given other tensors and settings to hold."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return
    builder = _guard_builder.get()
    _install_guard(source.make_guard(builder.TENSOR_SUBCLASS_METADATA_MATCH))
    _install_guard(_inner_names_source(source).make_guard(builder.EQUALS_MATCH))
    for name in tensor.__tensor_flatten__()[0]:
        part, part_source = getattr(tensor, name), _attribute_source(source, name)
        if isinstance(part, torch.Tensor):
            _guard_identity(part_source)
            _guard_contents(part, part_source)


def _guard_identity(source: Any) -> None:
    _install_guard(source.make_guard(_guard_builder.get().ID_MATCH))


def add_guard(check: Callable[[Any], bool], failure: str) -> None:
    """Run ``check`` before each call of the graph being compiled, once its other guards pass."""

    def frozen_weights(builder: Any, guard: Any) -> None:
        # On the root, where Dynamo's shortcuts for unchanged modules cannot skip it.
        _add_epilogue_guard(builder.guard_manager.root, check, [failure], None)

    _install_guard(_global_state_source().make_guard(frozen_weights))


def example_of(node: Any) -> Any:
    """The fake value that Dynamo recorded for a node."""
    return node.meta.get("example_value")


def is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def pins_attention_kernels(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "_sdpa_kernel"


def switches_grad_mode(name: str) -> bool:
    return name in ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")


def makes_dual_tensor(name: str) -> bool:
    return name == "_make_dual"
