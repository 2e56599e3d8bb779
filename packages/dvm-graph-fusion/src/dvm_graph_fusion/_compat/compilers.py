"""AOTAutograd and Inductor. They take seconds to import, so their names are found when needed."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from .._shared.patching import LazyName, require

_AOT = "torch._functorch._aot_autograd"
_TREES = "torch._inductor.cudagraph_trees"

AOT_AUTOGRAD = LazyName("torch._dynamo.backends.common", "aot_autograd")
AOT_CONFIG = LazyName("torch._functorch.config")
CACHEABLE_COMPILER = LazyName("torch._functorch.aot_autograd", "SerializableAOTDispatchCompiler")
CACHE_BYPASS = LazyName(f"{_AOT}.autograd_cache", "BypassAOTAutogradCache")
FLATTEN_INPUTS = LazyName("torch._dynamo.utils", "flatten_graph_inputs")
MIN_CUT = LazyName("torch._functorch.partitioners", "min_cut_rematerialization_partition")
OUTPUT_CODE = LazyName("torch._inductor.output_code", "OutputCode")

SAVE_IN_CACHE = LazyName(f"{_AOT}.autograd_cache", "AOTAutogradCache.save")
FLOATS_TO_TENSORS = LazyName(f"{_AOT}.graph_compile", "tensorify_python_scalars")
MAKE_AUTOGRAD_FUNCTION = LazyName(f"{_AOT}.runtime_wrappers", "AOTDispatchAutograd.post_compile")
FINISH_GRAPH = LazyName(f"{_AOT}.runtime_wrappers", "RuntimeWrapper.post_compile")
FUNCTIONALIZE = LazyName(
    "torch._subclasses.functional_tensor", "FunctionalTensorMode.__torch_dispatch__"
)
AOT_HOOKS = (SAVE_IN_CACHE, FLOATS_TO_TENSORS, MAKE_AUTOGRAD_FUNCTION, FINISH_GRAPH, FUNCTIONALIZE)

COMPILE_FLAT_GRAPH = LazyName("torch._inductor.compile_fx", "_compile_fx_main")
DECOMPOSE = LazyName("torch.fx.experimental.proxy_tensor", "maybe_handle_decomp")
REMOVE_NOOPS = LazyName("torch._inductor.fx_passes.post_grad", "remove_noop_ops")

CAPTURE_IN_TREE = LazyName(_TREES, "cudagraphify_impl")
TREE_MANAGER = LazyName(_TREES, "get_manager")
FIRST_UNCAPTURABLE = LazyName("torch._inductor.utils", "get_first_incompatible_cudagraph_node")
PLACEHOLDER_INFO = LazyName("torch._inductor.cudagraph_utils", "get_placeholder_info")


def reset_cuda_graph_trees() -> None:
    if _TREES in sys.modules:
        require(_TREES, "reset_cudagraph_trees")()


def slow_parts_of_cache_key() -> tuple[tuple[Any, str], ...]:
    """The places of what registers code generators, describes the system and lists the settings."""
    codecache = require("torch._inductor.codecache")
    return (
        (codecache, "init_backend_registration"),
        (codecache.CacheBase, "get_system"),
        (require("torch._inductor.config"), "_cache_config_serializer"),
    )


def with_other_forward(
    change: Callable[[Any, Any], Any], build: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call ``AOTDispatchAutograd.post_compile``, its forward now ``change(forward, metadata)``."""
    first, *rest = args
    if "fw_metadata" in kwargs:
        return build(change(first, kwargs["fw_metadata"]), *rest, **kwargs)
    forward = change(first.compiled_fw_func, first.fw_metadata)
    return build(dataclasses.replace(first, compiled_fw_func=forward))


@functools.cache
def flexible_layout_tag() -> Any:
    return require("torch", "Tag.flexible_layout")


def inductor_compiles_ahead_of_time() -> bool:
    return require("torch._inductor.virtualized", "V").aot_compilation is True


def inductor_writes_cpp_wrapper() -> bool:
    return bool(require("torch._inductor.config").cpp_wrapper) or inductor_compiles_ahead_of_time()
