"""What AOTAutograd and its cache get wrong, put right for the backend and inside Inductor.

- The cache's key and guards leave out Python floats, even one that tracing baked into the graph.
- Nothing checks that inputs which did not share memory when traced do not share it later.
- A backward that may overwrite its saved tensors refuses ``retain_graph=True``.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _compat
from .._ledger import LEDGER
from .._shared.patching import require
from . import overlap
from .thread_patch import in_this_thread


def compile_safely(
    compile_graph: Callable[[], Any], module: torch.fx.GraphModule, inputs: Sequence[Any]
) -> Any:
    """``compile_graph`` takes Dynamo's ``module`` through AOTAutograd."""
    # Where Dynamo left weights in the module, they are AOTAutograd's first inputs.
    members = module.named_parameters, module.named_buffers
    weights = [weight for named in members for _, weight in named(remove_duplicate=False)]
    example = [*weights, *inputs]
    tag = f"{torch.compiler.config.cache_key_tag}{_shared_storages(example)}"
    with (
        require("torch._functorch.config").patch(donated_buffer=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        _baked_floats_uncached(),
        _runtime_metadata() as metadata,
    ):
        compiled = compile_graph()

    for each in metadata:
        # A backward reads the setting again when it runs, and takes None for "some".
        each.bw_donated_idxs = []

    # The outermost graph finishes last.
    writes = [each.mutates_data for each in metadata[-1].input_info] if metadata else []
    if not any(writes):
        return compiled
    if len(writes) != len(example):
        # AOTAutograd merged inputs that overlap, and its graph holds just where they did.
        LEDGER.declined("graph", f"ran eagerly: {overlap.REASON}")
        return module.forward
    overlaps = overlap.overlap_check(example, {n for n, written in enumerate(writes) if written})

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if overlaps((*weights, *args) if weights else args):
            LEDGER.declined("graph", f"ran eagerly: {overlap.REASON}")
            return module(*args)
        return compiled(*args)

    return run


def check_hooks() -> None:
    """Raises ``MissingHookError`` now, and not in the middle of a compile."""
    _cache_class(), _runtime_wrapper_class()


def _cache_class() -> type:
    return _owner("autograd_cache", "AOTAutogradCache", "save")


def _runtime_wrapper_class() -> type:
    return _owner("runtime_wrappers", "RuntimeWrapper", "post_compile")


def _owner(module: str, name: str, method: str) -> type:
    require(f"torch._functorch._aot_autograd.{module}", f"{name}.{method}")
    return require(f"torch._functorch._aot_autograd.{module}", name)


def _shared_storages(inputs: Sequence[Any]) -> str:
    """For the cache's key, since what is traced depends on it. It is empty where none is shared."""
    users: dict[int, list[tuple[int, Any]]] = {}
    for position, value in enumerate(inputs):
        for part in overlap.memory_of(value) if isinstance(value, torch.Tensor) else ():
            storage = _compat.storage_identity(part)
            users.setdefault(storage, []).append((position, part.storage_offset()))
    return "".join(f":{sharing}" for sharing in users.values() if len(sharing) > 1)


@contextlib.contextmanager
def _runtime_metadata() -> Iterator[list[Any]]:
    """What AOTAutograd knows of each graph that it finishes, whether traced or from its cache."""
    found: list[Any] = []

    def note(post_compile: Callable[..., Any], *args: Any, runtime_metadata: Any) -> Any:
        found.append(runtime_metadata)
        return post_compile(*args, runtime_metadata=runtime_metadata)

    with in_this_thread(_runtime_wrapper_class(), "post_compile", note):
        yield found


@contextlib.contextmanager
def _baked_floats_uncached() -> Iterator[None]:
    """A graph is stored only if nothing that was traced depends on the value of a float input."""
    floats = _compat.float_inputs()
    if not floats:
        yield
        return

    def save_if_general(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if floats.isdisjoint(_compat.guarded_symbols()):
            save(*args, **kwargs)

    # An entry is saved when its backward graph is compiled, which must be while this holds.
    with (
        require("torch._functorch.config").patch(force_non_lazy_backward_lowering=True),
        in_this_thread(_cache_class(), "save", save_if_general),
    ):
        yield
