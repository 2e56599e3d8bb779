"""Drives AOTAutograd and its cache for the backend."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..._shared.patching import require
from ..safeguards import compile_safely, save_what_inputs_cannot_give_back
from ..thread_patch import in_this_thread
from .whole_ops import keeping_ops_whole


def compile_with_aot_autograd(
    graph: torch.fx.GraphModule,
    inputs: Any,
    compilers: Mapping[str, Callable[..., Any]],
    prepare_joint_graph: Callable[[torch.fx.Graph], None],
    cache_tag: str,
    for_cuda_graphs: bool,
) -> Any:
    """Traces forward and backward. The compilers' results go into AOTAutograd's own cache."""
    aot_autograd = require("torch._dynamo.backends.common", "aot_autograd")
    cacheable = require("torch._functorch.aot_autograd", "SerializableAOTDispatchCompiler")
    min_cut = require("torch._functorch.partitioners", "min_cut_rematerialization_partition")

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        save_what_inputs_cannot_give_back(joint.graph)
        prepare_joint_graph(joint.graph)
        return min_cut(joint, *args, **kwargs)

    backend = aot_autograd(
        **{role: cacheable(object, compiler) for role, compiler in compilers.items()},
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )

    def compile_flat(module: torch.nn.Module, flat: Any) -> Any:
        return compile_safely(lambda: backend(module, flat), module, flat)

    with _settings(cache_tag, for_cuda_graphs), _quick_cache_key(), keeping_ops_whole():
        if any(isinstance(value, list | tuple | dict) for value in inputs):  # compiled autograd's
            flatten = require("torch._dynamo.utils", "flatten_graph_inputs")
            return flatten(graph, inputs, compile_flat)
        return compile_flat(graph, inputs)


def cache_bypass(reason: str) -> Exception:
    return require("torch._functorch._aot_autograd.autograd_cache", "BypassAOTAutogradCache")(
        reason
    )


@contextlib.contextmanager
def _settings(tag: str, for_cuda_graphs: bool) -> Iterator[None]:
    functorch = require("torch._functorch.config")
    # An entry is saved when its backward graph is compiled, which must be while this holds.
    settings = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    if not for_cuda_graphs:
        # Checkpointed random ops would get generators of their own, and other numbers than eager.
        settings["graphsafe_rng_functionalization"] = False
    tag = f"{torch.compiler.config.cache_key_tag}:{tag}"
    with functorch.patch(settings), torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def _quick_cache_key() -> Iterator[None]:
    """The key would import Inductor's code generators and hash Triton, neither of which runs."""
    codecache, config = require("torch._inductor.codecache"), require("torch._inductor.config")
    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
        (codecache, "init_backend_registration", lambda _: None),
        (codecache.CacheBase, "get_system", lambda _: _describe_gpus()),
        (config, "_cache_config_serializer", lambda _, settings: _drop_kernel_choices(settings)),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, stand_in in stand_ins:
            if vars(owner).get(name) is not None:  # This only saves time, so any may be missing.
                patches.enter_context(in_this_thread(owner, name, stand_in))
        yield


def _drop_kernel_choices(settings: dict[str, Any]) -> None:
    """They steer only the code generators, which describing them would import."""
    settings.pop("inductor_choices_class", None)


def _describe_gpus() -> dict[str, Any]:
    """Tracing chooses attention kernels by these."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return {"cuda": torch.version.cuda, "gpus": [*map(torch.cuda.get_device_name, range(count))]}
