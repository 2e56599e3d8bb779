"""Drives AOTAutograd and its cache for the backend."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ... import _compat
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
    cacheable = _compat.CACHEABLE_COMPILER.get()

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        save_what_inputs_cannot_give_back(joint.graph)
        prepare_joint_graph(joint.graph)
        return _compat.MIN_CUT.get()(joint, *args, **kwargs)

    backend = _compat.AOT_AUTOGRAD.get()(
        **{role: cacheable(object, compiler) for role, compiler in compilers.items()},
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )

    def compile_flat(module: torch.nn.Module, flat: Any) -> Any:
        return compile_safely(lambda: backend(module, flat), module, flat)

    with _settings(cache_tag, for_cuda_graphs), _quick_cache_key(), keeping_ops_whole():
        if any(isinstance(value, list | tuple | dict) for value in inputs):  # compiled autograd's
            return _compat.FLATTEN_INPUTS.get()(graph, inputs, compile_flat)
        return compile_flat(graph, inputs)


def cache_bypass(reason: str) -> Exception:
    return _compat.CACHE_BYPASS.get()(reason)


@contextlib.contextmanager
def _settings(tag: str, for_cuda_graphs: bool) -> Iterator[None]:
    functorch = _compat.AOT_CONFIG.get()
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
    stand_ins: list[Callable[..., Any]] = [
        lambda _: None,
        lambda _: _describe_gpus(),
        lambda _, settings: _drop_kernel_choices(settings),
    ]
    with contextlib.ExitStack() as patches:
        for (owner, name), stand_in in zip(
            _compat.slow_parts_of_cache_key(), stand_ins, strict=True
        ):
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
